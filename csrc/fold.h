// Folds: gather one row of each operand and run a program of steps on them, all within the first-level cache.
#pragma once

#include <charconv>
#include <stdexcept>
#include <string_view>

#include "operand_gradients.h"
#include "steps.h"

namespace kge::KGE_TARGET {

// A parsed program and its scratch rows. Each thread has its own.
class Fold {
 public:
  explicit Fold(const FoldArgs& args) : operands_(args.operands) {
    std::vector<int> stack;
    int operand = 0;
    for (std::string_view rest = args.program; !rest.empty();) {
      const std::string_view token = rest.substr(0, rest.find(' '));
      rest.remove_prefix(std::min(rest.size(), token.size() + 1));
      nodes_.push_back(token == "row" ? row_node(operand++) : step_node(token, stack));
      stack.push_back(static_cast<int>(nodes_.size()) - 1);
    }
    for (const int root : stack) {
      nodes_[root].column = width;
      width += nodes_[root].rows.width;
    }
    int64_t size = 0;
    for (const Node& node : nodes_) size += 2 * round_up(node.rows.width, kLanes);
    T* free = buffer_.reserve(size);
    for (Node& node : nodes_) {
      node.scratch = free;
      node.grad_scratch = free + round_up(node.rows.width, kLanes);
      free += 2 * round_up(node.rows.width, kLanes);
    }
  }

  // Query b: in `out`, or in its table if the program only gathers.
  const T* forward(int64_t b, T* out) {
    for (Node& node : nodes_) {
      T* to = node.column < 0 ? node.scratch : out + node.column;
      if (node.step) {
        for (int i = 0; i < node.step->arity; ++i) node.rows.in[i] = nodes_[node.arguments[i]].value;
        node.step->forward(node.rows, to);
        node.value = to;
      } else if (const Operand& x = operands_[node.operand]; node.column < 0 || nodes_.size() == 1) {
        node.value = view_row(x.table, x.ids[b], to);
      } else {
        read_row(to, x.table, x.ids[b]);
      }
    }
    return nodes_.size() == 1 ? nodes_[0].value : out;
  }

  // After forward: writes each operand's gradient to to[operand], unless that is null.
  void backward(const T* grad, T* const* to) {
    const auto destination = [&](const Node& node) {
      return !node.step && to[node.operand] ? to[node.operand] : node.grad_scratch;
    };
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      const T* own = node->column < 0 ? node->grad_scratch : grad + node->column;
      if (node->step) {
        T* arguments[3];
        for (int i = 0; i < node->step->arity; ++i) arguments[i] = destination(nodes_[node->arguments[i]]);
        node->step->backward(node->rows, own, arguments);
      } else if (node->column >= 0 && to[node->operand]) {
        copy_row(to[node->operand], own, node->rows.width);
      }
    }
  }

  bool has_steps() const { return nodes_.size() > operands_.size(); }

  KGE_INLINE void prefetch(int64_t b) const {
    for (const Operand& x : operands_) {
      prefetch_list(x.ids.data, b);
      KGE_TARGET::prefetch(x.table, x.ids[b]);
    }
  }

  int64_t width = 0;

 private:
  struct Node {
    const Step* step = nullptr;
    int operand = -1, arguments[3] = {};
    StepRows rows = {};
    // Where it stands in the query, or -1 for a step's argument.
    int64_t column = -1;
    const T* value = nullptr;
    T *scratch = nullptr, *grad_scratch = nullptr;
  };

  Node row_node(int operand) const {
    Node node;
    node.operand = operand;
    node.rows.width = operands_.at(operand).table.width;
    return node;
  }

  Node step_node(std::string_view token, std::vector<int>& stack) const {
    Node node;
    const std::string_view name = token.substr(0, token.find(':'));
    for (const Step& step : kSteps) node.step = name == step.name ? &step : node.step;
    if (!node.step || static_cast<int>(stack.size()) < node.step->arity)
      throw std::invalid_argument("bad fold");
    for (int i = node.step->arity; i-- > 0; stack.pop_back()) node.arguments[i] = stack.back();
    node.rows.first_width = nodes_[node.arguments[0]].rows.width;
    node.rows.width = nodes_[node.arguments[node.step->arity - 1]].rows.width;
    token.remove_prefix(name.size());
    for (double& scalar : node.rows.scalars) {
      if (token.empty()) break;
      token.remove_prefix(std::from_chars(token.data() + 1, token.data() + token.size(), scalar).ptr -
                          token.data());
    }
    return node;
  }

  const std::vector<Operand>& operands_;
  std::vector<Node> nodes_;
  Buffer buffer_;
};

inline void fold(const FoldArgs& args, const Table& out) {
  const int workers = workers_for(out.rows, kTrafficCost * out.rows * out.width);
  in_parallel(workers, [&](int worker) {
    Fold program(args);
    const Range rows = share(out.rows, worker, workers);
    for (int64_t b = rows.begin; b < rows.end; ++b) {
      if (b + kLookAhead < rows.end) program.prefetch(b + kLookAhead);
      T* to = matrix(out)[b];
      if (const T* query = program.forward(b, to); query != to) copy_row(to, query, out.width);
    }
  });
}

// `started` are gradients that the caller has added to already.
inline void add_fold_gradients(const FoldArgs& args, const Table& grad, const std::vector<Table>& started) {
  const int workers = workers_for(grad.rows, kTrafficCost * grad.rows * grad.width);
  OperandGradients grads(args.operands, started, grad.rows, true, workers);
  PerWorker<Fold> programs(workers);
  std::vector<Buffer> queries(workers);
  grads.in_chunks([&](int worker, Range chunk) {
    Fold& program = programs.get(worker, args);
    const Range rows = share(chunk.size(), worker, workers);
    for (int64_t b = chunk.begin + rows.begin; b < chunk.begin + rows.end; ++b) {
      if (b + kLookAhead < grad.rows) grads.prefetch(worker, b + kLookAhead);
      if (program.has_steps()) {
        if (b + kLookAhead < grad.rows) program.prefetch(b + kLookAhead);
        program.forward(b, queries[worker].reserve(grad.width));
      }
      grads.add(worker, b, [&](T* const* to) { program.backward(matrix(grad)[b], to); });
    }
  });
}

inline void fold_backward(const FoldArgs& args, const Table& grad) { add_fold_gradients(args, grad, {}); }

}  // namespace kge::KGE_TARGET
