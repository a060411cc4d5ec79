// Message passing with small blocks, which is bound by memory: a few columns of all nodes at a time.
//
// Columns of different blocks never meet. So each thread copies a narrow strip of the tables into one of its
// own, which its caches hold far more nodes of, and walks the whole graph for it. A bundle's messages stay in
// registers, and one visit to a node serves both directions.
#pragma once

#include <numeric>

#include "relation_window.h"

namespace kge::KGE_TARGET {

// The ends that have a weight, of the bundles that carry a message. Each strip reads this list, so it is
// short.
struct EdgeList {
  struct End {
    uint32_t node;
    T weight;
  };
  // A bundle's shorter side comes first. Each side starts where the one before it stops.
  struct Stop {
    const End *few, *many;
    int side_of_few;
  };
  static constexpr int kAhead = 16;

  explicit EdgeList(const MessageArgs& args)
      : ends(new End[args.bundles.starts[2 * args.bundles.count] + kAhead]), firsts(args.relations + 1) {
    const Bundles& all = args.bundles;
    const T* weights = static_cast<const T*>(all.weights);
    const auto list = [&, nodes = all.nodes.data](const int64_t* span, End* next) {
      for (int64_t i = span[0], end = span[1]; i < end; ++i) {
        *next = {static_cast<uint32_t>(nodes[i]), weights[i]};
        next += weights[i] != 0;
      }
      return next;
    };
    End* next = ends.get();
    stops.reserve(all.count + 1);
    stops.push_back({next, next, 0});
    for (int64_t b = 0; b < all.count; ++b) {
      const int64_t* span = all.starts.data + 2 * b;
      const int side = span[1] - span[0] > span[2] - span[1];
      End *few = list(span + side, next), *many = list(span + !side, few);
      if (few == next || many == few) continue;
      stops.push_back({few, next = many, side});
      ++firsts[all.relations[b] + 1];
    }
    std::fill_n(next, kAhead, End{});
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  }

  std::unique_ptr<End[]> ends;
  // Relation r has those after stops[firsts[r]], up to and with stops[firsts[r + 1]].
  std::vector<Stop> stops;
  std::vector<int64_t> firsts;
};

// As many blocks of size K as fit lie side by side in each of a strip's N vectors. The matrices have a *line*
// for each element of a block, which a shuffle spreads over that block's lanes.
template <int K, int N, bool kMatrixGrads>
class StripWalk {
 public:
  // A node's row holds its strip of `from`, then with kMatrixGrads that of `x`, then that of `to`.
  static constexpr int kRead = kMatrixGrads ? 2 * N : N, kRow = (kRead + N) * kLanes;
  // For the messages of heads, and for those of tails.
  using Lines = Vec[2][N][K];

  static void walk(const EdgeList& edges, int64_t relation, T* rows, const Lines& lines, Lines& grads) {
    using End = EdgeList::End;
    const auto collect = [rows](const End* end, Vec(&sums)[kRead]) KGE_LAMBDA {
      const T *row = rows + int64_t{kRow} * end->node,
              *ahead = rows + int64_t{kRow} * end[EdgeList::kAhead].node;
      const Vec weight = splat(end->weight);
      unroll<ceil_div(kRow * sizeof(T), kCacheLine)>(
          [&](auto line) KGE_LAMBDA { __builtin_prefetch(ahead + line * kCacheLine / sizeof(T)); });
      unroll<kRead>([&](auto n) KGE_LAMBDA { sums[n] = fma(weight, load(row + n * kLanes), sums[n]); });
    };
    const auto deliver = [rows](End end, const Vec(&message)[N]) KGE_LAMBDA {
      T* row = rows + int64_t{kRow} * end.node + kRead * kLanes;
      unroll<N>([&](auto n) KGE_LAMBDA {
        store(row + n * kLanes, fma(splat(end.weight), message[n], load(row + n * kLanes)));
      });
    };
    const EdgeList::Stop *stop = &edges.stops[edges.firsts[relation]],
                         *last = &edges.stops[edges.firsts[relation + 1]];
    for (const End* end = stop->many; stop++ < last;) {
      // The longer side is visited once, and the shorter one before and after it.
      const End *first = end, *few = stop->few, *many = stop->many;
      const int side = stop->side_of_few;
      Vec of_few[kRead] = {}, of_many[kRead] = {}, message[N];
      do collect(end, of_few);
      while (++end < few);
      multiply(of_few, lines[side], message);
      do {
        collect(end, of_many);
        deliver(*end, message);
      } while (++end < many);
      multiply(of_many, lines[!side], message);
      do deliver(*first, message);
      while (++first < few);
      if constexpr (kMatrixGrads) {
        add_outer(of_few, of_many, grads[side]);
        add_outer(of_many, of_few, grads[!side]);
      }
    }
  }

 private:
  template <int I>
  struct Spread {
    static constexpr int from(int j) { return std::min(j / K * K + I, kLanes - 1); }
  };

  static KGE_INLINE void multiply(const Vec (&sums)[kRead], const Vec (&lines)[N][K], Vec (&out)[N]) {
    unroll<N>([&](auto n) KGE_LAMBDA {
      out[n] = Vec{};
      unroll<K>([&](auto i)
                    KGE_LAMBDA { out[n] = fma(shuffle<Spread<i>>(sums[n], sums[n]), lines[n][i], out[n]); });
    });
  }

  static KGE_INLINE void add_outer(const Vec (&sums)[kRead], const Vec (&others)[kRead], Vec (&grads)[N][K]) {
    unroll<N>([&](auto n) KGE_LAMBDA {
      unroll<K>([&](auto i) KGE_LAMBDA {
        grads[n][i] = fma(shuffle<Spread<i>>(sums[n], sums[n]), others[N + n], grads[n][i]);
      });
    });
  }
};

class SmallBlocks {
 public:
  static bool suit(const MessageArgs& args) {
    const Table& x = args.x.table;
    return !args.coefficients.table.width && args.matrices.table.width <= kLanes * x.width &&
           x.rows <= UINT32_MAX;
  }

  SmallBlocks(const MessageArgs& args, const NodeTables& tables, bool backward)
      : args_(args),
        edges_(args),
        tables_(tables),
        backward_(backward),
        d_(tables.x.width),
        k_(args.matrices.table.width / d_),
        span_(kLanes / k_ * k_) {}

  void run() const {
    const int64_t units = ceil_div(d_, kUnit * span_);
    const int workers = workers_for(
        units, kTrafficCost * d_ * (edges_.stops.back().many - edges_.ends.get() + tables_.x.rows));
    in_parallel(workers, [&](int worker) {
      Buffer buffer;
      const Range own = share(d_, worker, workers, kUnit * span_);
      for (int64_t first = own.begin; first < own.end; first += 2 * kUnit * span_) {
        const Range columns{first, std::min(own.end, first + 2 * kUnit * span_)};
        with_constant<kLanes>(k_, [&](auto K) {
          with_constant<2>(ceil_div(columns.size(), kUnit * span_), [&](auto units) {
            constexpr int N = units * kUnit;
            args_.matrices.grad.data ? pass<K, N, true>(columns, buffer) : pass<K, N, false>(columns, buffer);
          });
        });
      }
    });
  }

 private:
  static constexpr int64_t kRowsAhead = 64;
  // A strip has this many vectors, or twice as many.
  static constexpr int kUnit = kVectorBytes == kCacheLine ? 1 : 2;

  // Of an entry of a matrix: among the strip's lines, and among its stored entries.
  struct Place {
    int line, stored;
  };

  template <int K, int N, bool kMatrixGrads>
  void pass(Range columns, Buffer& buffer) const {
    using Walk = StripWalk<K, N, kMatrixGrads>;
    const Matrix rows = buffer.reserve(tables_.x.rows, Walk::kRow);
    read_strip(rows, columns, N, kMatrixGrads);
    const std::vector<Place> places = places_of(columns);
    for (int64_t r = 0; r < args_.relations; ++r) {
      if (edges_.firsts[r] == edges_.firsts[r + 1]) continue;
      typename Walk::Lines lines = {}, grads = {};
      read_lines(reinterpret_cast<T*>(lines), r, columns, N, places);
      Walk::walk(edges_, r, rows.data, lines, grads);
      if (kMatrixGrads) add_lines(reinterpret_cast<const T*>(grads), r, columns, N, places);
    }
    if (tables_.to.data) write_strip(rows.from_column(Walk::kRead * kLanes), columns);
  }

  // Calls f(place in the strip, column, lanes) for each vector.
  template <class F>
  KGE_INLINE void for_vectors(Range columns, const F& f) const {
    for (int64_t j = columns.begin, at = 0; j < columns.end; j += span_, at += kLanes)
      f(at, j, static_cast<int>(std::min(span_, columns.end - j)));
  }

  // Strips lie too far apart for the hardware's prefetcher. A masked vector waits for all that it spans.
  static KGE_INLINE void fetch(const Table& table, int64_t row, Range columns) {
    prefetch_row(matrix(table)[std::min(row + kRowsAhead, table.rows - 1)] + columns.begin,
                 round_up(columns.size(), kLanes) - 1);
  }

  __attribute__((noinline)) void read_strip(Matrix rows, Range columns, int vectors, bool with_x) const {
    for (int64_t i = 0; i < tables_.x.rows; ++i) {
      T* row = rows[i];
      for (int64_t at = 0; at < rows.stride; at += kLanes) store(row + at, Vec{});
      for (int part = 0; part <= with_x; ++part, row += vectors * kLanes) {
        const Table& table = part ? tables_.x : tables_.from;
        const T* from = matrix(table)[i];
        fetch(table, i, columns);
        for_vectors(columns,
                    [&](int64_t at, int64_t j, int lanes) { store(row + at, load(from + j, lanes)); });
      }
    }
  }

  __attribute__((noinline)) void write_strip(Matrix rows, Range columns) const {
    for (int64_t i = 0; i < tables_.to.rows; ++i) {
      T *to = matrix(tables_.to)[i], *row = rows[i];
      fetch(tables_.to, i, columns);
      for_vectors(columns, [&](int64_t at, int64_t j, int lanes) { store(to + j, load(row + at), lanes); });
    }
  }

  // Backward has the blocks transposed.
  std::vector<Place> places_of(Range columns) const {
    std::vector<Place> places;
    const int64_t row_step = backward_ ? 1 : kLanes, column_step = backward_ ? kLanes : 1;
    for_vectors(columns, [&](int64_t at, int64_t column, int lanes) {
      for (int64_t lane = 0; lane < lanes; lane += k_) {
        const int64_t size = std::min(k_, lanes - lane), stored = (column - columns.begin + lane) * k_;
        for (int64_t i = 0; i < size; ++i) {
          for (int64_t j = 0; j < size; ++j)
            places.push_back({static_cast<int>(at * k_ + lane + i * row_step + j * column_step),
                              static_cast<int>(stored + i * k_ + j)});
        }
      }
    });
    return places;
  }

  // Of the matrix that multiplies the sums of this side.
  int64_t matrix_row(int64_t relation, int side) const {
    return (side ^ backward_) * args_.relations + relation;
  }

  __attribute__((noinline)) void read_lines(T* lines, int64_t relation, Range columns, int vectors,
                                            const std::vector<Place>& places) const {
    const Table& all = args_.matrices.table;
    for (int side = 0; side < 2; ++side, lines += vectors * k_ * kLanes) {
      const char* first = address(all, matrix_row(relation, side)) + columns.begin * k_ * element_bytes(all);
      // The next relation's, and this one's gradient, arrive during the walk.
      if (is_native(all)) prefetch_row(reinterpret_cast<const T*>(first) + all.stride, columns.size() * k_);
      if (const Table& grad = args_.matrices.grad; grad.data)
        prefetch_row(matrix(grad)[matrix_row(relation, side)] + columns.begin * k_, columns.size() * k_);
      T widened[2 * kUnit * kLanes * kLanes];
      const T* stored =
          view_row({const_cast<char*>(first), 1, columns.size() * k_, 0, all.dtype}, 0, widened);
      for (const Place& place : places) lines[place.line] = stored[place.stored];
    }
  }

  __attribute__((noinline)) void add_lines(const T* lines, int64_t relation, Range columns, int vectors,
                                           const std::vector<Place>& places) const {
    for (int side = 0; side < 2; ++side, lines += vectors * k_ * kLanes) {
      T* stored = matrix(args_.matrices.grad)[matrix_row(relation, side)] + columns.begin * k_;
      for (const Place& place : places) stored[place.stored] += lines[place.line];
    }
  }

  const MessageArgs& args_;
  const EdgeList edges_;
  const NodeTables tables_;
  const bool backward_;
  // `span_` columns share a vector.
  const int64_t d_, k_, span_;
};

}  // namespace kge::KGE_TARGET
