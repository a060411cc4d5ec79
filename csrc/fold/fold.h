// Folds: gather one row of each operand and run a program of steps on them, all within the first-level cache.
#pragma once

#include <stdexcept>
#include <string_view>

#include "../common/parse.h"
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
    few = std::clamp<int64_t>(kCachedBytes / (size * sizeof(T)) / 4 * 4, 4, kMaxFew);
    T* free = buffer_.reserve(few * size);
    for (Node& node : nodes_) {
      const int64_t stride = round_up(node.rows.width, kLanes);
      for (int n = 0; n < few; ++n, free += 2 * stride) node.scratch[n] = free, node.grads[n] = free + stride;
    }
  }

  // The queries: in the rows of `out`, or in their table if the program only gathers.
  const T* const* forward(const Few& queries, Matrix out) {
    const int count = count_ = queries.count;
    for (int n = 0; n < count; ++n) results_[n] = out[n];
    for (Node& node : nodes_) {
      for (int n = 0; node.column >= 0 && n < count; ++n) node.scratch[n] = results_[n] + node.column;
      for (int n = 0; n < count; ++n) node.values[n] = node.scratch[n];
      if (node.step) {
        node.step->forward(arguments(node), node.scratch);
      } else if (const Operand& x = operands_[node.operand];
                 is_native(x.table) && (node.column < 0 || nodes_.size() == 1)) {
        for (int n = 0; n < count; ++n) node.values[n] = matrix(x.table)[x.ids[queries.numbers[n]]];
      } else {
        for (int n = 0; n < count; ++n) read_row(node.scratch[n], x.table, x.ids[queries.numbers[n]]);
      }
    }
    return nodes_.size() == 1 ? nodes_[0].values : results_;
  }

  // Writes the gradient of query n's operand i to to[i][n]. Steps need `forward` to have run.
  void backward(int count, Matrix grad, const OperandGradients::Rows* to) {
    count_ = count;
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      for (int n = 0; node->column >= 0 && n < count; ++n) node->grads[n] = grad[n] + node->column;
      if (node->step) {
        T* const* rows[3];
        for (int i = 0; i < node->step->arity; ++i) {
          const Node& argument = nodes_[node->arguments[i]];
          rows[i] = argument.step ? argument.grads : to[argument.operand].data();
        }
        node->step->backward(arguments(*node), node->grads, rows);
      } else if (node->column >= 0 && operands_[node->operand].grad.data) {
        for (int n = 0; n < count; ++n) copy_row(to[node->operand][n], node->grads[n], node->rows.width);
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
  // How many queries to take at once.
  int few;

 private:
  static constexpr int64_t kCachedBytes = 24 << 10;

  struct Node {
    const Step* step = nullptr;
    int operand = -1, arguments[3] = {};
    StepRows rows = {};
    // Where it stands in the query, or -1 for a step's argument.
    int64_t column = -1;
    const T* values[kMaxFew];
    T *scratch[kMaxFew], *grads[kMaxFew];
  };

  FewRows arguments(const Node& node) const {
    FewRows rows{node.rows, {}, count_};
    for (int i = 0; i < node.step->arity; ++i) rows.in[i] = nodes_[node.arguments[i]].values;
    return rows;
  }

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
    size_t colon = 0;
    for (double& scalar : node.rows.scalars) {
      if ((colon = token.find(':', colon + 1)) == token.npos) break;
      scalar = parse_number(token.data() + colon + 1);
    }
    return node;
  }

  const std::vector<Operand>& operands_;
  std::vector<Node> nodes_;
  Buffer buffer_;
  T* results_[kMaxFew];
  int count_ = 0;
};

// Calls visit(selection) for these rows, a few at a time, and before that expect(row) for the next few.
template <class Expect, class Visit>
KGE_INLINE void few_at_a_time(Range rows, int few, const Expect& expect, const Visit& visit) {
  for (int64_t b = rows.begin; b < rows.end;) {
    Few some;
    for (; some.count < few && b < rows.end; ++b) {
      if (b + few < rows.end) expect(b + few);
      some.numbers[some.count++] = b;
    }
    visit(some);
  }
}

inline void fold(const FoldArgs& args, const Table& out) {
  in_shares(out.rows, kTrafficCost * out.rows * out.width, [&](Range own) {
    Fold program(args);
    const auto expect = [&](int64_t b) KGE_LAMBDA { program.prefetch(b); };
    few_at_a_time(own, program.few, expect, [&](const Few& some) {
      const Matrix to = matrix(out).from_row(some.numbers[0]);
      const T* const* queries = program.forward(some, to);
      for (int n = 0; n < some.count; ++n) {
        if (queries[n] != to[n]) copy_row(to[n], queries[n], out.width);
      }
    });
  });
}

inline Table folded(const FoldArgs& args, int64_t rows, Buffer& buffer) {
  const Table queries = buffer.table(rows, Fold(args).width);
  fold(args, queries);
  return queries;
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
    const auto expect = [&](int64_t b) KGE_LAMBDA {
      grads.prefetch(worker, b);
      if (program.has_steps()) program.prefetch(b);
    };
    const Range own{chunk.begin + rows.begin, chunk.begin + rows.end};
    few_at_a_time(own, program.few, expect, [&](const Few& some) {
      if (program.has_steps()) program.forward(some, queries[worker].reserve(program.few, grad.width));
      grads.add(worker, some, [&](const OperandGradients::Rows* to) {
        program.backward(some.count, matrix(grad).from_row(some.numbers[0]), to);
      });
    });
  });
}

inline void fold_backward(const FoldArgs& args, const Table& grad) { add_fold_gradients(args, grad, {}); }

}  // namespace kge::KGE_TARGET
