// What the binding layer and the message-passing kernels share. kge_kernels/ops/propagate.py has the formula.
#pragma once

#include "kernels.h"

namespace kge {

// Edges of one relation each, sorted by it. Bundle b has the entries starts[2 b] to starts[2 b + 1] as heads,
// and from there to starts[2 b + 2] as tails. An entry is a node, and a weight in the compute type.
struct Bundles {
  int64_t count;
  Ids relations, starts, nodes;
  const void* weights;
};

// scales * (x weight^T + bias), where the weight is one flat row. Each may be null; without a weight, all
// are.
struct SelfLoop {
  Operand weight, bias;
  Table scales;
};

struct MessageArgs {
  Operand x, matrices, coefficients;
  SelfLoop loop;
  int64_t relations;
  Bundles bundles;
};

// Messages go from the rows of `from` to those of `to`, which may be null. `x` and `from` have the compute
// type.
struct NodeTables {
  Table x, from, to;
};

struct MessageKernels {
  void (*propagate)(const MessageArgs&, const Table& out);
  void (*propagate_backward)(const MessageArgs&, const Table& grad);
};

}  // namespace kge
