// What a relation does to a candidate e before a form scores it. The relation is a row of the form's weights.
//
//   matrix_distance              M e, for the row M
//   clamped_distance:LIMIT       e M, scaled down to a p-norm of at most LIMIT
//   activated_dot                act(e + s), for the row s
//   layer_hidden                 W act(e + s), where W is the first rows of the weights
//
// Panels and rows are projected with the same roundings, which are also those of the folds. So a candidate
// that equals the query's own entity is at a distance of exactly zero.
#pragma once

#include <bit>
#include <functional>
#include <optional>

#include "../common/parse.h"
#include "../common/workers.h"
#include "../simd/activations.h"
#include "../simd/norms.h"
#include "form.h"

namespace kge::KGE_TARGET {

// `query_width` counts a last column, in which a sweep's sorted copy of the queries keeps their relations.
struct ProjectionSpec {
  static std::optional<ProjectionSpec> of(const FormSpec& form, int64_t query_width) {
    const int64_t q = query_width - 1 - form.query_bias;
    const std::string& name = form.name;
    if (name == "matrix_distance") return {{.inner = "distance", .width = q, .multiplies = true}};
    if (name == "activated_dot") return {{.inner = "dot", .width = q, .shifts = true}};
    if (name == "layer_hidden")
      return {{.inner = "hidden", .width = q / 2, .shifts = true, .multiplies = true}};
    if (!name.starts_with("clamped_distance:")) return {};
    const double limit = parse_number(name.data() + name.find(':') + 1);
    return {{.inner = "distance", .width = q, .multiplies = true, .clamps = true, .limit = limit}};
  }

  FormSpec inner_form(FormSpec form) const {
    form.name = inner;
    return form;
  }
  // The rows of the weights that all relations share.
  int64_t shared_rows() const { return shifts && multiplies ? width : 0; }
  // Roughly how many pairs of the inner form take as long as projecting a candidate of this width.
  int64_t cost(int64_t candidate_width) const { return multiplies ? candidate_width : 12; }

  const char* inner;
  // Of a projected candidate.
  int64_t width;
  bool shifts = false, multiplies = false, clamps = false;
  double limit = 0;
};

KGE_INLINE int64_t relation_of(const T* query, int64_t width) { return std::bit_cast<Int>(query[width - 1]); }

// Each thread has its own.
class Projection {
 public:
  Projection(const FormSpec& form, int64_t candidate_width, const ProjectionSpec& spec)
      : spec(spec), form_(form), d_(candidate_width), e_(spec.width) {}

  void select(int64_t relation) {
    if (relation == relation_) return;
    relation_ = relation;
    if (spec.shifts) {
      shift_ = view_row(form_.weights.table, form_.weights.ids[relation], shift_buffer_.reserve(d_));
    } else {
      stored_ = turned_ = {};
    }
  }

  // Candidates stay along the lanes, so nothing is transposed.
  void project_panels(const Block& block, const Block& projected) {
    for (int64_t c = 0; c < block.count; c += kPanel) {
      T *from = block.line(c, 0), *to = projected.line(c, 0);
      if (spec.shifts) {
        T* hidden = spec.multiplies ? hidden_buffer_.reserve(d_ * kPanel) : to;
        activate_panel(from, hidden);
        from = hidden;
      }
      if (spec.multiplies) {
        gemm(e_, kPanel, d_, from_right() ? transposed(in_place()) : Left{in_place()}, {from, kPanel},
             {to, kPanel}, Write::kAssign);
      }
      if (spec.clamps) with_norm(form_.parameter, false, [&](auto norm) { clamp_panel(norm, to); });
    }
  }

  // Called for each row's number in the course of a product, to fetch what is needed after it.
  using Meanwhile = std::function<void(int64_t)>;

  // The result lasts until the next call.
  Matrix project_rows(Matrix rows, int64_t count, const Meanwhile& meanwhile = {}) {
    count_ = count;
    given_ = hidden_ = rows;
    if (spec.shifts) activate_rows();
    if (!spec.multiplies) return projected_ = hidden_;
    projected_ = projected_buffer_.reserve(count, spread(e_));
    multiply(hidden_, false, projected_, Write::kAssign, meanwhile);
    if (spec.clamps) with_norm(form_.parameter, false, [&](auto norm) { clamp_rows(norm); });
    return projected_;
  }

  // Added to, unless null.
  struct Gradients {
    Matrix candidates;
    T* relation;
    Matrix shared_rows;
  };

  // From the gradient g of the last projected rows, which it overwrites.
  void backward(Matrix g, const Gradients& to, const Meanwhile& meanwhile = {}) {
    if (spec.clamps) with_norm(form_.parameter, false, [&](auto norm) { clamp_backward(norm, g); });
    if (spec.multiplies && to.relation) {
      const Matrix grad = spec.shifts ? to.shared_rows : Matrix{to.relation, from_right() ? e_ : d_};
      from_right() ? gemm(d_, e_, count_, transposed(hidden_), g, grad, Write::kAdd)
                   : gemm(e_, d_, count_, transposed(g), hidden_, grad, Write::kAdd);
    }
    if (!spec.shifts) {
      if (to.candidates.data) multiply(g, true, to.candidates, Write::kAdd, meanwhile);
    } else if (spec.multiplies) {
      const Matrix hidden_grad = hidden_grad_buffer_.reserve(count_, spread(d_));
      multiply(g, true, hidden_grad, Write::kAssign, meanwhile);
      activate_backward(hidden_grad, to);
    } else {
      activate_backward(g, to);
    }
  }

  const ProjectionSpec spec;

 private:
  // Whether the matrix is stored as d x e, not e x d.
  bool from_right() const { return spec.clamps; }

  Table matrix_table() const {
    const Table& weights = form_.weights.table;
    if (spec.shifts) return {weights.data, e_, d_, weights.stride, weights.dtype};
    const int64_t columns = from_right() ? e_ : d_;
    return {const_cast<char*>(address(weights, form_.weights.ids[relation_])), weights.width / columns,
            columns, columns, weights.dtype};
  }

  Matrix stored() {
    if (stored_.data) return stored_;
    const Table table = matrix_table();
    stored_ = stored_buffer_.reserve(table.rows, spread(table.width));
    for (int64_t i = 0; i < table.rows; ++i) read_row(stored_[i], table, i);
    return stored_;
  }

  Matrix in_place() { return is_native(form_.weights.table) ? matrix(matrix_table()) : stored(); }

  Matrix turned() {
    if (turned_.data) return turned_;
    const Table table = matrix_table();
    turned_ = turned_buffer_.reserve(table.width, spread(table.rows));
    transpose(in_place(), table.rows, table.width, turned_);
    return turned_;
  }

  // Rows of width d to those of width e, or `back`.
  void multiply(Matrix rows, bool back, Matrix out, Write write, const Meanwhile& meanwhile) {
    const Matrix factor = back == from_right() ? turned() : stored();
    const int64_t depth = back ? e_ : d_, columns = back ? d_ : e_;
    if (!meanwhile) return gemm(count_, columns, depth, {rows}, factor, out, write);
    const int strips = static_cast<int>(ceil_div(columns, kPanel));
    for (int64_t strip = 0, done = 0; strip < strips; ++strip) {
      const Range own = share(columns, strip, strips, kLanes);
      for (int64_t i = 0, end; i < count_; i = end) {
        end = std::min(count_, i + kTileRows);
        while (done * strips < strip * count_ + end) meanwhile(done++);
        gemm(end - i, own.size(), depth, {rows.from_row(i)}, factor.from_column(own.begin),
             out.from_row(i).from_column(own.begin), write);
      }
    }
  }

  void activate_panel(const T* from, T* to) const {
    with_activation(form_, [&, d = d_, shift = shift_](auto act) {
      for (int64_t j = 0; j < d; ++j, from += kPanel, to += kPanel) {
        const T s = shift[j];
        unroll<kTileVectors>([&](auto n)
                                 KGE_LAMBDA { store(to + n * kLanes, act(load(from + n * kLanes) + s)); });
      }
    });
  }

  void activate_rows() {
    hidden_ = hidden_buffer_.reserve(count_, spread(d_));
    with_activation(form_, [&, shift = shift_](auto act) {
      for (int64_t c = 0; c < count_; ++c) {
        const T* e = given_[c];
        T* to = hidden_[c];
        along(d_, [&](auto at) KGE_LAMBDA { at.store(to, act(at.load(e) + at.load(shift))); });
      }
    });
  }

  void activate_backward(Matrix g, const Gradients& to) {
    // Summing these rows on their own keeps the rounding error from growing with their number.
    T* sum = sum_buffer_.zeros(1, d_).data;
    with_activation(form_, [&, shift = shift_](auto act) {
      for (int64_t c = 0; c < count_; ++c) {
        const T *e = given_[c], *hidden = hidden_[c];
        T* own = g[c];
        along(d_, [&](auto at) KGE_LAMBDA {
          const Vec through = at.load(own) * act.slope(at.load(e) + at.load(shift), at.load(hidden));
          at.store(own, through);
          at.add(sum, through);
        });
        if (to.candidates.data) add_row(to.candidates[c], own, d_);
      }
    });
    if (to.relation) add_row(to.relation, sum, d_);
  }

  KGE_INLINE Vec clamp_factor(Vec length) const {
    const Vec limit = splat(spec.limit);
    return limit / max(limit, length);
  }

  // Each of norm_score's lanes is a vector here.
  template <class Norm>
  void clamp_panel(Norm norm, T* panel) const {
    const int64_t e = e_;
    Vec factors[kTileVectors];
    for (int n = 0; n < kTileVectors; ++n) {
      const T* column = panel + n * kLanes;
      Vec sums[kLanes] = {};
      along(e, [&](auto at) KGE_LAMBDA {
        unroll<kLanes>([&](auto j) KGE_LAMBDA {
          if (j < at.count) sums[j] = norm.add(sums[j], load(column + (at.at + j) * kPanel));
        });
      });
      factors[n] = clamp_factor(-norm.finish(merged<Norm>(sums)));
    }
    for (int64_t j = 0; j < e; ++j, panel += kPanel) {
      unroll<kTileVectors>(
          [&](auto n) KGE_LAMBDA { store(panel + n * kLanes, factors[n] * load(panel + n * kLanes)); });
    }
  }

  template <class Norm, int kDistance = kLanes / 2>
  static KGE_INLINE Vec merged(Vec (&sums)[kLanes]) {
    unroll<kDistance>([&](auto j) KGE_LAMBDA { sums[j] = Norm::merge(sums[j], sums[j + kDistance]); });
    if constexpr (kDistance > 1) return merged<Norm, kDistance / 2>(sums);
    return sums[0];
  }

  template <class Norm>
  void clamp_rows(Norm norm) {
    lengths_ = length_buffer_.reserve(count_);
    for (int64_t c = 0; c < count_; ++c) {
      const T* x = projected_[c];
      lengths_[c] = -norm_score<Vec>(norm, e_, [&](auto at) KGE_LAMBDA { return at.load(x); })[0];
    }
    for (int64_t c = 0; c < count_; ++c) {
      T* x = projected_[c];
      const Vec factor = clamp_factor(splat(lengths_[c]));
      along(e_, [&](auto at) KGE_LAMBDA { at.store(x, factor * at.load(x)); });
    }
  }

  // A norm's gradient does not change with the length, so the clamped row gives it too.
  template <class Norm>
  void clamp_backward(Norm norm, Matrix g) const {
    for (int64_t c = 0; c < count_; ++c) {
      if (lengths_[c] < static_cast<T>(spec.limit)) continue;
      const T* y = projected_[c];
      T* own = g[c];
      const Vec factor = clamp_factor(splat(lengths_[c]));
      norm_backward<Vec>(
          norm, e_, dot(own, y, e_) / lengths_[c], [&](auto at) KGE_LAMBDA { return at.load(y); },
          [&](auto at, Vec dx) KGE_LAMBDA { at.store(own, fma(factor, at.load(own), dx)); });
    }
  }

  const FormSpec& form_;
  const int64_t d_, e_;
  int64_t relation_ = -1, count_ = 0;
  const T* shift_ = nullptr;
  T* lengths_ = nullptr;
  Matrix stored_, turned_, given_, hidden_, projected_;
  Buffer shift_buffer_, stored_buffer_, turned_buffer_, hidden_buffer_, hidden_grad_buffer_,
      projected_buffer_, length_buffer_, sum_buffer_;
};

}  // namespace kge::KGE_TARGET
