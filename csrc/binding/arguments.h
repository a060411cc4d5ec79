// From tensors to what the kernels take. kge_kernels/ops has checked shapes and dtypes, and allocated the
// results. What takes reading data is checked here.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>

#include "python.h"

namespace kge {

using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Optionals = std::vector<Optional>;
using Slots = std::vector<int64_t>;

// torch's objects of these names.
inline struct {
  PyObject *float64, *bfloat16, *float16, *int32;
} dtypes;

// The named tuples of kge_kernels/definitions.
struct FormFields {
  std::string name, variant;
  double parameter;
  bool query_bias, candidate_bias;
  auto fields() { return std::tie(name, variant, parameter, query_bias, candidate_bias); }
};

struct Sweep {
  Tensor queries;
  Tensors candidates;
  Optional weights, relation_ids;
  FormFields form;
  auto fields() { return std::tie(queries, candidates, weights, relation_ids, form); }
  int64_t count() const { return candidates.empty() ? queries.sizes[1] : candidates[0].sizes[0]; }
};

struct Pairs {
  Tensors operands, candidates;
  Optional weights;
  Optionals operand_ids;
  Optional candidate_ids, relation_ids;
  std::string program;
  FormFields form;
  auto fields() {
    return std::tie(operands, candidates, weights, operand_ids, candidate_ids, relation_ids, program, form);
  }
};

inline Table table(const Tensor& tensor) {
  const Dtype dtype = tensor.dtype == dtypes.float64    ? Dtype::kFloat64
                      : tensor.dtype == dtypes.bfloat16 ? Dtype::kBFloat16
                      : tensor.dtype == dtypes.float16  ? Dtype::kFloat16
                                                        : Dtype::kFloat32;
  return {tensor.data, tensor.sizes[0], tensor.sizes[1], tensor.strides[0], dtype};
}

inline Table result(const Tensor& tensor) {
  ask_for_huge_pages(tensor.data, tensor.count() * (tensor.dtype == dtypes.float64 ? 8 : 4));
  return table(tensor);
}

inline int64_t* integers(const Tensor& tensor) { return static_cast<int64_t*>(tensor.data); }

// Converts one call's arguments, and checks its ids, and owns those that had to be copied.
class Call {
 public:
  Call() = default;
  // Tables take their gradients in the order in which they are converted.
  Call(const Tensors& grads, const Slots& slots) : slots_(slots) {
    for (const Tensor& grad : grads) grads_.push_back(result(grad));
  }

  Ids ids(const char* name, const Optional& tensor, int64_t limit) {
    if (!tensor) return {};
    const bool narrow = tensor->dtype == dtypes.int32;
    if (!narrow && tensor->is_dense() && tensor->count() &&
        in_range(integers(*tensor), tensor->count(), limit))
      return {integers(*tensor)};
    int64_t* copy = copies_.emplace_back(new int64_t[tensor->count()]).get();
    narrow ? read<int32_t>(name, *tensor, limit, copy) : read<int64_t>(name, *tensor, limit, copy);
    return {copy};
  }

  // The elements in order, copied if they have other strides.
  template <class X>
  const X* dense(const Tensor& tensor) {
    const X* from = static_cast<const X*>(tensor.data);
    if (tensor.is_dense()) return from;
    X* copy = reinterpret_cast<X*>(copies_.emplace_back(new int64_t[tensor.count()]).get());
    for (int64_t i = 0; i < tensor.sizes[0]; ++i) {
      for (int64_t j = 0; j < tensor.sizes[1]; ++j)
        copy[i * tensor.sizes[1] + j] = from[i * tensor.strides[0] + j * tensor.strides[1]];
    }
    return copy;
  }

  const void* reals(const Tensor& tensor) {
    return tensor.dtype == dtypes.float64 ? static_cast<const void*>(dense<double>(tensor))
                                          : dense<float>(tensor);
  }

  Operand operand(const Tensor& tensor, Ids ids = {}) {
    const int64_t slot = next_ < slots_.size() ? slots_[next_++] : -1;
    return {table(tensor), ids, slot < 0 ? Table{} : grads_.at(slot)};
  }

  Operand operand(const Tensor& tensor, const char* name, const Optional& selection) {
    return operand(tensor, ids(name, selection, tensor.sizes[0]));
  }

  std::vector<Operand> operands(const Tensors& tensors, Ids ids = {}) {
    std::vector<Operand> all;
    for (const Tensor& tensor : tensors) all.push_back(operand(tensor, ids));
    return all;
  }

  FoldArgs fold(const Tensors& tensors, const char* name, const Optionals& selections,
                const std::string& program) {
    FoldArgs args{{}, program};
    for (size_t i = 0; i < tensors.size(); ++i)
      args.operands.push_back(operand(tensors[i], name, selections.at(i)));
    return args;
  }

  Operand weights(const Optional& tensor) { return tensor ? operand(*tensor) : Operand{}; }

  SweepArgs sweep(const Sweep& x) {
    return {operand(x.queries), operands(x.candidates), x.count(), form(x.form, x.weights, x.relation_ids)};
  }

  PairedArgs pairs(const Pairs& x) {
    return {fold(x.operands, "operand_ids", x.operand_ids, x.program),
            operands(x.candidates, ids("candidate_ids", x.candidate_ids, x.candidates.at(0).sizes[0])),
            form(x.form, x.weights, x.relation_ids)};
  }

 private:
  FormSpec form(const FormFields& x, const Optional& rows, const Optional& relation_ids) {
    return {x.name,
            x.variant,
            x.parameter,
            x.query_bias,
            x.candidate_bias,
            weights(rows),
            ids("relation_ids", relation_ids, rows ? rows->sizes[0] : 0)};
  }

  // Without a branch, an id below 0 or above the last leaves its sign.
  static bool in_range(const int64_t* ids, int64_t count, int64_t limit) {
    const uint64_t last = limit - 1;
    const auto signs = [last](uint64_t id) { return id | (last - id); };
    return static_cast<int64_t>(std::transform_reduce(ids, ids + count, uint64_t{0}, std::bit_or(), signs)) >=
           0;
  }

  template <class Id>
  static void read(const char* name, const Tensor& tensor, int64_t limit, int64_t* to) {
    const bool matrix = tensor.dimensions == 2;
    const int64_t rows = matrix ? tensor.sizes[0] : 1, columns = tensor.sizes[matrix];
    const int64_t row_stride = tensor.strides[0], stride = tensor.strides[matrix];
    const Id* from = static_cast<const Id*>(tensor.data);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        const int64_t id = *to++ = from[i * row_stride + j * stride];
        if (static_cast<uint64_t>(id) >= static_cast<uint64_t>(limit)) out_of_range(name, id, limit);
      }
    }
  }

  [[noreturn]] static void out_of_range(const char* name, int64_t id, int64_t limit) {
    throw std::out_of_range(std::string(name) + " holds " + std::to_string(id) +
                            ", which is out of range for a table of " + std::to_string(limit) + " rows");
  }

  std::vector<Table> grads_;
  Slots slots_;
  size_t next_ = 0;
  std::vector<std::unique_ptr<int64_t[]>> copies_;
};

inline Csr csr(Call& call, const Optional& spans, const Optional& members, int64_t candidates) {
  if (!spans || !members) return {};
  const Csr all{call.dense<int64_t>(*spans), call.dense<int64_t>(*members)};
  for (int64_t i = 0, end = spans->count(), size = members->count(); i < end; i += 2) {
    const int64_t first = all.offsets[i], last = all.offsets[i + 1];
    if (first < 0 || first > last || last > size) {
      throw std::out_of_range("spans holds " + std::to_string(first) + " to " + std::to_string(last) +
                              ", which is out of range for " + std::to_string(size) + " members");
    }
    if (first == last || (i && first == all.offsets[i - 2] && last == all.offsets[i - 1])) continue;
    if (all.indices[first] < 0 || all.indices[last - 1] >= candidates ||
        std::adjacent_find(all.indices + first, all.indices + last, std::greater_equal()) !=
            all.indices + last) {
      throw std::out_of_range("members must be increasing ids of the " + std::to_string(candidates) +
                              " candidates, but those of query " + std::to_string(i / 2) + " are not");
    }
  }
  return all;
}

inline Ids sorted_ids(Call& call, const char* name, const Tensor& tensor, int64_t limit) {
  const Ids ids = call.ids(name, tensor, limit);
  const int64_t *end = ids.data + tensor.count(), *fall = std::is_sorted_until(ids.data, end);
  if (fall == end) return ids;
  throw std::invalid_argument(std::string(name) + " must be sorted, got " + std::to_string(fall[0]) +
                              " after " + std::to_string(fall[-1]));
}

inline Bundles bundles(Call& call, const Tensor& relations, const Tensor& starts, const Tensor& nodes,
                       const Tensor& weights, int64_t relation_count, int64_t node_count) {
  return {relations.count(), sorted_ids(call, "relations", relations, relation_count),
          sorted_ids(call, "starts", starts, nodes.count() + 1), call.ids("nodes", nodes, node_count),
          weights.data};
}

}  // namespace kge
