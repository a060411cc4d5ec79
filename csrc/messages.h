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

struct MessageArgs {
  Operand x, matrices, coefficients;
  int64_t relations;
  Bundles bundles;
};

struct MessageKernels {
  void (*propagate)(const MessageArgs&, const Table& out);
  void (*propagate_backward)(const MessageArgs&, const Table& grad);
};

}  // namespace kge
