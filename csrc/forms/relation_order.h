// The queries of a form that projects its candidates, sorted by their relation.
#pragma once

#include <numeric>

#include "../common/workers.h"
#include "projection.h"

namespace kge::KGE_TARGET {

struct RelationOrder {
  RelationOrder(int64_t queries, const FormSpec& form) : order(queries) {
    const Operand& weights = form.weights;
    std::vector<int64_t> numbers(queries);
    for (int64_t b = 0; b < queries; ++b) numbers[b] = form.relations[b];
    const auto sort = [&] { std::ranges::stable_sort(order, {}, [&](int64_t b) { return numbers[b]; }); };
    std::iota(order.begin(), order.end(), 0);
    sort();
    if (!weights.grad.data && merge_copies(numbers, weights.table)) sort();
    for (int64_t n = 0; n < queries; ++n) {
      if (n && numbers[order[n]] == rows.back()) continue;
      rows.push_back(numbers[order[n]]);
      starts.push_back(n);
    }
    starts.push_back(queries);
  }

  // Relation i is row rows[i] of the weights, and has the queries order[starts[i] : starts[i + 1]].
  std::vector<int64_t> order, rows, starts;

 private:
  // A caller who has gathered the relations brings many copies of each. Returns whether there were any.
  bool merge_copies(std::vector<int64_t>& numbers, const Table& weights) const {
    const size_t bytes = weights.width * element_bytes(weights);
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
