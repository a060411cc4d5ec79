// From tensors to raw pointers. kge_kernels/ops has checked shapes and dtypes, and allocated the results.
// What takes reading data is checked here, before any thread starts, since the message of an error inside
// torch's parallel loop is lost.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>

#include "kernels.h"
#include "messages.h"

namespace kge {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Optionals = std::vector<Optional>;
using Slots = std::vector<int64_t>;

// Reads a string argument and frees it. torch's own conversion to std::string leaks a copy on every call (as
// of 2.13), and those few bytes pin down the freed tensors around them: megabytes for each training step.
inline std::string take(StringHandle handle) {
  size_t length;
  const char* data;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
  std::string text(data, length);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

inline Table table(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  const Dtype dtype = type == ScalarType::Double     ? Dtype::kFloat64
                      : type == ScalarType::BFloat16 ? Dtype::kBFloat16
                      : type == ScalarType::Half     ? Dtype::kFloat16
                                                     : Dtype::kFloat32;
  return {tensor.data_ptr(), tensor.size(0), tensor.size(1), tensor.stride(0), dtype};
}

inline Table result(const Tensor& tensor) {
  ask_for_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
  return table(tensor);
}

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
    if (tensor->scalar_type() == ScalarType::Long && tensor->is_contiguous() && tensor->numel()) {
      const int64_t* all = static_cast<const int64_t*>(tensor->data_ptr());
      if (in_range(all, tensor->numel(), limit)) return {all};
    }
    int64_t* copy = copies_.emplace_back(new int64_t[tensor->numel()]).get();
    tensor->scalar_type() == ScalarType::Int ? read<int32_t>(name, *tensor, limit, copy)
                                             : read<int64_t>(name, *tensor, limit, copy);
    return {copy};
  }

  Operand operand(const Tensor& tensor, Ids ids = {}) {
    const int64_t slot = next_ < slots_.size() ? slots_[next_++] : -1;
    return {table(tensor), ids, slot < 0 ? Table{} : grads_.at(slot)};
  }

  Operand operand(const Tensor& tensor, const char* name, const Optional& selection) {
    return operand(tensor, ids(name, selection, tensor.size(0)));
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

 private:
  // Without a branch, an id below 0 or above the last leaves its sign.
  static bool in_range(const int64_t* ids, int64_t count, int64_t limit) {
    const uint64_t last = limit - 1;
    const auto signs = [last](uint64_t id) { return id | (last - id); };
    return static_cast<int64_t>(std::transform_reduce(ids, ids + count, uint64_t{0}, std::bit_or(), signs)) >=
           0;
  }

  template <class Id>
  static void read(const char* name, const Tensor& tensor, int64_t limit, int64_t* to) {
    const bool matrix = tensor.dim() == 2;
    const int64_t rows = matrix ? tensor.size(0) : 1, columns = tensor.size(matrix);
    const int64_t row_stride = tensor.stride(0), stride = tensor.stride(matrix);
    const Id* from = static_cast<const Id*>(tensor.data_ptr());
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

inline Sets sets(const Optional& spans, const Optional& members, int64_t candidates) {
  if (!spans || !members) return {};
  const Sets all{static_cast<const int64_t*>(spans->data_ptr()),
                 static_cast<const int64_t*>(members->data_ptr())};
  for (int64_t i = 0, end = spans->numel(), size = members->numel(); i < end; i += 2) {
    const int64_t first = all.spans[i], last = all.spans[i + 1];
    if (first < 0 || first > last || last > size) {
      throw std::out_of_range("spans holds " + std::to_string(first) + " to " + std::to_string(last) +
                              ", which is out of range for " + std::to_string(size) + " members");
    }
    if (first == last || (i && first == all.spans[i - 2] && last == all.spans[i - 1])) continue;
    if (all.members[first] < 0 || all.members[last - 1] >= candidates ||
        std::adjacent_find(all.members + first, all.members + last, std::greater_equal()) !=
            all.members + last) {
      throw std::out_of_range("members must be increasing ids of the " + std::to_string(candidates) +
                              " candidates, but those of query " + std::to_string(i / 2) + " are not");
    }
  }
  return all;
}

inline int64_t count_candidates(const Tensor& queries, const Tensors& candidates) {
  return candidates.empty() ? queries.size(1) : candidates[0].size(0);
}

inline Ids sorted_ids(Call& call, const char* name, const Tensor& tensor, int64_t limit) {
  const Ids ids = call.ids(name, tensor, limit);
  const int64_t *end = ids.data + tensor.numel(), *fall = std::is_sorted_until(ids.data, end);
  if (fall == end) return ids;
  throw std::invalid_argument(std::string(name) + " must be sorted, got " + std::to_string(fall[0]) +
                              " after " + std::to_string(fall[-1]));
}

inline Bundles bundles(Call& call, const Tensor& relations, const Tensor& starts, const Tensor& nodes,
                       const Tensor& weights, int64_t relation_count, int64_t node_count) {
  return {relations.numel(), sorted_ids(call, "relations", relations, relation_count),
          sorted_ids(call, "starts", starts, nodes.numel() + 1), call.ids("nodes", nodes, node_count),
          weights.data_ptr()};
}

}  // namespace kge
