// What the binding layer and the kernels share: raw pointers, shapes and a table of entry points.
// The ops' docstrings in kge_kernels/ops say what each kernel computes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kge {

enum class Dtype { kFloat32, kFloat64, kBFloat16, kFloat16 };

// A matrix with dense rows. Results and gradients have the compute dtype; a null one is not wanted.
struct Table {
  void* data = nullptr;
  int64_t rows = 0, width = 0, stride = 0;
  Dtype dtype = Dtype::kFloat32;
};

// Row numbers, checked against their table. Null selects every row in order.
struct Ids {
  const int64_t* data = nullptr;
  int64_t operator[](int64_t i) const { return data ? data[i] : i; }
};

struct Operand {
  Table table;
  Ids ids;
  Table grad;
};

struct FormSpec {
  std::string name, variant;
  double parameter;
  bool query_bias, candidate_bias;
  Operand weights;
  Ids relations;  // For a projecting form, each query's row of the weights.
};

struct FoldArgs {
  std::vector<Operand> operands;
  std::string program;
};

struct PairedArgs {
  FoldArgs fold;
  std::vector<Operand> candidates;  // They share their ids.
  FormSpec form;
};

struct SweepArgs {
  Operand queries;
  std::vector<Operand> candidates;
  int64_t count;  // of candidates
  FormSpec form;
};

// Sorted ids for each query: indices[offsets[2 b] : offsets[2 b + 1]]. Each has a start and an end of its
// own, so that queries can share their ids. With null offsets, all are empty.
struct Csr {
  const int64_t* offsets = nullptr;
  const int64_t* indices = nullptr;
};

struct LossSpec {
  Csr positives;
  bool softmax;
  double on, off;
};

struct ConvEShape {
  int64_t channels, height, width, kernel_height, kernel_width, first_row, end_row;
};

struct ConvEArgs {
  Operand heads, relations, filters, dense;
  int64_t queries;
  ConvEShape shape;
};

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

struct Kernels {
  void (*fold)(const FoldArgs&, const Table& out);
  void (*fold_backward)(const FoldArgs&, const Table& grad);
  void (*paired)(const PairedArgs&, const Table& out);
  void (*paired_backward)(const PairedArgs&, const Table& grad);
  void (*relation_matmul)(const Operand& x, const Operand& matrices, int64_t slices, bool transpose,
                          const Table& out);
  void (*relation_outer)(const Operand& x, const Operand& y, Ids relations, int64_t rows, int64_t slices,
                         const Table& out);
  void (*sweep)(const SweepArgs&, const Table& out);
  void (*sweep_backward)(const SweepArgs&, const Table& grad);
  // These two return whether a score was NaN.
  bool (*sweep_rank)(const SweepArgs&, Ids targets, Csr excluded, int64_t competitors, int64_t* counts);
  bool (*sweep_topk)(const SweepArgs&, Csr excluded, const void* floor, const Table& values, int64_t* ids);
  void (*sweep_loss)(const SweepArgs&, const LossSpec&, void* losses, void* normalizers);
  void (*sweep_loss_backward)(const SweepArgs&, const LossSpec&, const void* grad, const void* normalizers);
  // On entry, `losses` holds their gradients.
  void (*sweep_loss_gradients)(const SweepArgs&, const LossSpec&, void* losses);
  double (*fma_peak)();
  void (*conve_layers)(const ConvEArgs&, const Table& out);
  void (*conve_layers_backward)(const ConvEArgs&, const Table& grad);
  void (*spectrum)(const Operand& x, bool adjoint, const Table& out);
  void (*core_gradients)(const Operand& x, const Operand& y, const Operand& relations, const Operand& core,
                         int64_t rows);
  void (*propagate)(const MessageArgs&, const Table& out);
  void (*propagate_backward)(const MessageArgs&, const Table& grad);
};

// For fresh memory. Faulting in its pages one by one can take longer than filling them.
void ask_for_huge_pages(void* data, int64_t bytes);

// Torch's thread pool, which the binding layer lends to the kernels.
int thread_count();
void run_workers(int workers, void (*work)(int worker, const void* context), const void* context);

// Throws once Ctrl-C has been pressed. Any worker may call it; it costs about as much as reading a clock.
struct Interrupted {};
void check_interrupt();

}  // namespace kge
