// The queries of a form that projects its candidates, sorted by their relation.
#pragma once

#include <numeric>

#include "forms/projection.h"
#include "workers.h"

namespace kge::KGE_TARGET {

struct RelationOrder {
  // Throws if a query names no row of the weights.
  RelationOrder(const Table& queries, const Operand& weights) : order(queries.rows) {
    std::vector<int64_t> numbers(queries.rows);
    for (int64_t b = 0; b < queries.rows; ++b)
      numbers[b] = checked(matrix(queries)[b][queries.width - 1], weights.table);
    const auto sort = [&] { std::ranges::stable_sort(order, {}, [&](int64_t b) { return numbers[b]; }); };
    std::iota(order.begin(), order.end(), 0);
    sort();
    if (!weights.grad.data && merge_copies(numbers, weights.table)) sort();
    for (int64_t n = 0; n < queries.rows; ++n) {
      if (n && numbers[order[n]] == rows.back()) continue;
      rows.push_back(numbers[order[n]]);
      starts.push_back(n);
    }
    starts.push_back(queries.rows);
  }

  // Relation i is row rows[i] of the weights, and has the queries order[starts[i] : starts[i + 1]].
  std::vector<int64_t> order, rows, starts;

 private:
  static int64_t checked(T number, const Table& weights) {
    // Beyond this, neighbouring numbers would have been rounded to one.
    if (weights.rows > int64_t{1} << std::numeric_limits<T>::digits) {
      throw std::invalid_argument("weights must have at most 2^24 rows in float32, got " +
                                  std::to_string(weights.rows));
    }
    if (number >= 0 && number < weights.rows && number == std::floor(number)) return number;
    throw std::out_of_range("queries must end in the number of one of the " + std::to_string(weights.rows) +
                            " rows of weights, got " + std::to_string(number));
  }

  // A caller who has gathered the relations brings many copies of each. Returns whether there were any.
  bool merge_copies(std::vector<int64_t>& numbers, const Table& weights) const {
    const size_t bytes = row_bytes(weights);
    // Comparing whole rows at each step of the sort would take longer than a few needless projections.
    const auto start = [&](int64_t b) {
      return std::string_view(address(weights, numbers[b]), std::min<size_t>(bytes, 4 * kCacheLine));
    };
    std::vector<int64_t> alike = order;
    std::ranges::stable_sort(alike, {}, start);
    bool merged = false;
    int64_t kept = -1, previous = -1;
    for (const int64_t b : alike) {
      const int64_t own = numbers[b];
      if (own != std::exchange(previous, own) &&
          (kept < 0 || std::memcmp(address(weights, own), address(weights, kept), bytes))) {
        kept = own;
      }
      merged |= kept != own;
      numbers[b] = kept;
    }
    return merged;
  }
};

}  // namespace kge::KGE_TARGET
