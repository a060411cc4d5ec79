// The kernels as private torch ops, through LibTorch's stable ABI, and what they borrow from the process.
#include <Python.h>
#include <sys/mman.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "arguments.h"
#include "distinct.h"
#include "instruction_sets.h"
#include "kernels.h"

namespace kge {

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void run_workers(int workers, void (*work)(int, const void*), const void* context) {
  torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(static_cast<int>(worker), context);
  });
}

// Only for large arrays, as NumPy does.
void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (bytes >= 2 * kHugePage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

namespace {

const Kernels& kernels_for(const Tensor& tensor) {
  const InstructionSet& set = *chosen_instruction_set();
  return *(tensor.scalar_type() == ScalarType::Double ? set.for_double : set.for_float);
}

// The argument lists that several ops share: their parameters, their conversion, and their schema.
#define FORM_PARAMETERS \
  StringHandle form, StringHandle variant, double parameter, bool query_bias, bool candidate_bias
#define FORM_SPEC {take(form), take(variant), parameter, query_bias, candidate_bias, call.weights(weights)}
#define FORM_SCHEMA "str form, str variant, float parameter, bool query_bias, bool candidate_bias"

#define PAIRED_PARAMETERS                                                                                \
  Tensors operands, Tensors candidates, Optional weights, Optionals operand_ids, Optional candidate_ids, \
      StringHandle fold, FORM_PARAMETERS
#define PAIRED_ARGS                                             \
  {call.fold(operands, "operand_ids", operand_ids, take(fold)), \
   call.operands(candidates, call.ids("candidate_ids", candidate_ids, candidates.at(0).size(0))), FORM_SPEC}
#define PAIRED_SCHEMA                                                                                       \
  "Tensor[] operands, Tensor[] candidates, Tensor? weights, Tensor?[] operand_ids, Tensor? candidate_ids, " \
  "str fold, " FORM_SCHEMA

#define SWEEP_PARAMETERS Tensor queries, Tensors candidates, Optional weights, FORM_PARAMETERS
#define SWEEP_ARGS \
  {call.operand(queries), call.operands(candidates), count_candidates(queries, candidates), FORM_SPEC}
#define SWEEP_SCHEMA "Tensor queries, Tensor[] candidates, Tensor? weights, " FORM_SCHEMA

#define LOSS_PARAMETERS \
  SWEEP_PARAMETERS, Tensor spans, Tensor members, StringHandle link, double on, double off
#define LOSS_ARGS                                                                                 \
  SWEEP_ARGS, {                                                                                   \
    sets(spans, members, count_candidates(queries, candidates)), take(link) == "softmax", on, off \
  }
#define LOSS_SCHEMA SWEEP_SCHEMA ", Tensor spans, Tensor members, str link, float on, float off"

#define MESSAGE_PARAMETERS                                                                         \
  Tensor x, Tensor matrices, Optional coefficients, Tensor relations, Tensor starts, Tensor nodes, \
      Tensor weights, int64_t count, Optional loop, Optional bias, Optional scales
#define MESSAGE_ARGS                                                            \
  {call.operand(x),                                                             \
   call.operand(matrices),                                                      \
   call.weights(coefficients),                                                  \
   {call.weights(loop), call.weights(bias), scales ? table(*scales) : Table{}}, \
   count,                                                                       \
   bundles(call, relations, starts, nodes, weights, count, x.size(0))}
#define MESSAGE_SCHEMA                                                                               \
  "Tensor x, Tensor matrices, Tensor? coefficients, Tensor relations, Tensor starts, Tensor nodes, " \
  "Tensor weights, int count, Tensor? loop=None, Tensor? bias=None, Tensor? scales=None"

#define CONVE_PARAMETERS                                                                                  \
  Tensor heads, Tensor relations, Tensor filters, Tensor dense, Optional head_ids, Optional relation_ids, \
      std::vector<int64_t> sizes
#define CONVE_ARGS                                                                                    \
  {                                                                                                   \
    call.operand(heads, "head_ids", head_ids), call.operand(relations, "relation_ids", relation_ids), \
        call.operand(filters), call.operand(dense), head_ids.value_or(heads).size(0), {               \
      sizes.at(0), sizes.at(1), sizes.at(2), sizes.at(3), sizes.at(4), sizes.at(5), sizes.at(6)       \
    }                                                                                                 \
  }
#define CONVE_SCHEMA                                                                                       \
  "Tensor heads, Tensor relations, Tensor filters, Tensor dense, Tensor? head_ids, Tensor? relation_ids, " \
  "int[] sizes"

int64_t distinct(Tensor used, Tensor places, Tensor ids, int64_t limit) {
  Call call;
  return find_distinct(call.ids("ids", ids, limit), ids.numel(), limit,
                       static_cast<int64_t*>(used.data_ptr()), static_cast<int64_t*>(places.data_ptr()));
}

void fold(Tensor out, Tensors operands, Optionals ids, StringHandle program) {
  Call call;
  kernels_for(out).fold(call.fold(operands, "ids", ids, take(program)), result(out));
}

void fold_backward(Tensors grads, Slots slots, Tensor grad, Tensors operands, Optionals ids,
                   StringHandle program) {
  Call call(grads, slots);
  kernels_for(grad).fold_backward(call.fold(operands, "ids", ids, take(program)), table(grad));
}

void paired(Tensor out, PAIRED_PARAMETERS) {
  Call call;
  kernels_for(out).paired(PAIRED_ARGS, result(out));
}

void paired_backward(Tensors grads, Slots slots, Tensor grad, PAIRED_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).paired_backward(PAIRED_ARGS, table(grad));
}

void relation_matmul(Tensor out, Tensor x, Tensor matrices, Optional x_ids, Optional relation_ids,
                     int64_t slices, bool transpose) {
  Call call;
  kernels_for(out).relation_matmul(call.operand(x, "x_ids", x_ids),
                                   call.operand(matrices, "relation_ids", relation_ids), slices, transpose,
                                   result(out));
}

void relation_outer(Tensor out, Tensor x, Tensor y, Optional x_ids, Optional y_ids, Optional relation_ids,
                    int64_t slices) {
  Call call;
  kernels_for(out).relation_outer(call.operand(x, "x_ids", x_ids), call.operand(y, "y_ids", y_ids),
                                  call.ids("relation_ids", relation_ids, out.size(0)),
                                  x_ids.value_or(x).size(0), slices, result(out));
}

void core_gradients(Tensors grads, Slots slots, Tensor x, Tensor y, Optional x_ids, Optional y_ids,
                    Tensor relations, Tensor core, Optional relation_ids) {
  Call call(grads, slots);
  const Operand by_row = call.operand(relations, "relation_ids", relation_ids), shared = call.operand(core);
  kernels_for(x).core_gradients(call.operand(x, "x_ids", x_ids), call.operand(y, "y_ids", y_ids), by_row,
                                shared, x_ids.value_or(x).size(0));
}

void spectrum(Tensor out, Tensor x, Optional ids, bool adjoint) {
  Call call;
  kernels_for(out).spectrum(call.operand(x, "ids", ids), adjoint, result(out));
}

void conve_layers(Tensor out, CONVE_PARAMETERS) {
  Call call;
  kernels_for(out).conve_layers(CONVE_ARGS, result(out));
}

void conve_layers_backward(Tensors grads, Slots slots, Tensor grad, CONVE_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).conve_layers_backward(CONVE_ARGS, table(grad));
}

const MessageKernels& message_kernels_for(const Tensor& tensor) {
  const InstructionSet& set = *chosen_instruction_set();
  return *(tensor.scalar_type() == ScalarType::Double ? set.messages_for_double : set.messages_for_float);
}

void propagate(Tensor out, MESSAGE_PARAMETERS) {
  Call call;
  message_kernels_for(out).propagate(MESSAGE_ARGS, result(out));
}

void propagate_backward(Tensors grads, Slots slots, Tensor grad, MESSAGE_PARAMETERS) {
  Call call(grads, slots);
  message_kernels_for(grad).propagate_backward(MESSAGE_ARGS, table(grad));
}

void sweep(Tensor out, SWEEP_PARAMETERS) {
  Call call;
  kernels_for(out).sweep(SWEEP_ARGS, result(out));
}

void sweep_backward(Tensors grads, Slots slots, Tensor grad, SWEEP_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).sweep_backward(SWEEP_ARGS, table(grad));
}

void sweep_rank(Tensor counts, Tensor any_nan, SWEEP_PARAMETERS, Tensor targets, Optional spans,
                Optional members, int64_t competitors) {
  Call call;
  const SweepArgs args = SWEEP_ARGS;
  *static_cast<bool*>(any_nan.data_ptr()) =
      kernels_for(queries).sweep_rank(args, call.ids("targets", targets, args.count),
                                      sets(spans, members, count_candidates(queries, candidates)),
                                      competitors, static_cast<int64_t*>(counts.data_ptr()));
}

void sweep_topk(Tensor values, Tensor ids, Tensor any_nan, SWEEP_PARAMETERS, Optional spans, Optional members,
                Optional floor) {
  Call call;
  *static_cast<bool*>(any_nan.data_ptr()) = kernels_for(values).sweep_topk(
      SWEEP_ARGS, sets(spans, members, count_candidates(queries, candidates)),
      floor ? floor->data_ptr() : nullptr, table(values), static_cast<int64_t*>(ids.data_ptr()));
}

void sweep_loss(Tensor losses, Tensor normalizers, LOSS_PARAMETERS) {
  Call call;
  kernels_for(losses).sweep_loss(LOSS_ARGS, losses.data_ptr(), normalizers.data_ptr());
}

void sweep_loss_backward(Tensors grads, Slots slots, Tensor grad, Tensor normalizers, LOSS_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).sweep_loss_backward(LOSS_ARGS, grad.data_ptr(), normalizers.data_ptr());
}

void sweep_loss_gradients(Tensors grads, Slots slots, Tensor losses, LOSS_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(losses).sweep_loss_gradients(LOSS_ARGS, losses.data_ptr());
}

std::string instruction_set() { return chosen_instruction_set().load()->name; }
void use_instruction_set(StringHandle name) { chosen_instruction_set() = find_instruction_set(take(name)); }
double fma_peak() { return chosen_instruction_set().load()->for_float->fma_peak(); }

}  // namespace

#define BACKWARD_SCHEMA "Tensor(a!)[] grads, int[] slots, Tensor grad, "
#define FOR_EACH_OP(OP)                                                                                      \
  OP(distinct, "(Tensor(a!) used, Tensor(b!) places, Tensor ids, int limit) -> int")                         \
  OP(fold, "(Tensor(a!) out, Tensor[] operands, Tensor?[] ids, str fold) -> ()")                             \
  OP(fold_backward, "(" BACKWARD_SCHEMA "Tensor[] operands, Tensor?[] ids, str fold) -> ()")                 \
  OP(paired, "(Tensor(a!) out, " PAIRED_SCHEMA ") -> ()")                                                    \
  OP(paired_backward, "(" BACKWARD_SCHEMA PAIRED_SCHEMA ") -> ()")                                           \
  OP(relation_matmul,                                                                                        \
     "(Tensor(a!) out, Tensor x, Tensor matrices, Tensor? x_ids, Tensor? relation_ids, int slices, bool "    \
     "transpose) -> ()")                                                                                     \
  OP(relation_outer,                                                                                         \
     "(Tensor(a!) out, Tensor x, Tensor y, Tensor? x_ids, Tensor? y_ids, Tensor? relation_ids, int slices) " \
     "-> ()")                                                                                                \
  OP(core_gradients,                                                                                         \
     "(Tensor(a!)[] grads, int[] slots, Tensor x, Tensor y, Tensor? x_ids, Tensor? y_ids, Tensor "           \
     "relations, "                                                                                           \
     "Tensor core, Tensor? relation_ids) -> ()")                                                             \
  OP(spectrum, "(Tensor(a!) out, Tensor x, Tensor? ids, bool adjoint) -> ()")                                \
  OP(conve_layers, "(Tensor(a!) out, " CONVE_SCHEMA ") -> ()")                                               \
  OP(conve_layers_backward, "(" BACKWARD_SCHEMA CONVE_SCHEMA ") -> ()")                                      \
  OP(propagate, "(Tensor(a!) out, " MESSAGE_SCHEMA ") -> ()")                                                \
  OP(propagate_backward, "(" BACKWARD_SCHEMA MESSAGE_SCHEMA ") -> ()")                                       \
  OP(sweep, "(Tensor(a!) out, " SWEEP_SCHEMA ") -> ()")                                                      \
  OP(sweep_backward, "(" BACKWARD_SCHEMA SWEEP_SCHEMA ") -> ()")                                             \
  OP(sweep_rank, "(Tensor(a!) counts, Tensor(b!) any_nan, " SWEEP_SCHEMA                                     \
                 ", Tensor targets, Tensor? spans, Tensor? members, int competitors) -> ()")                 \
  OP(sweep_topk, "(Tensor(a!) values, Tensor(b!) ids, Tensor(c!) any_nan, " SWEEP_SCHEMA                     \
                 ", Tensor? spans, Tensor? members, Tensor? floor) -> ()")                                   \
  OP(sweep_loss, "(Tensor(a!) losses, Tensor(b!) normalizers, " LOSS_SCHEMA ") -> ()")                       \
  OP(sweep_loss_backward, "(" BACKWARD_SCHEMA "Tensor normalizers, " LOSS_SCHEMA ") -> ()")                  \
  OP(sweep_loss_gradients, "(Tensor(a!)[] grads, int[] slots, Tensor(b!) losses, " LOSS_SCHEMA ") -> ()")    \
  OP(instruction_set, "() -> str")                                                                           \
  OP(instruction_set_names, "() -> str")                                                                     \
  OP(use_instruction_set, "(str name) -> ()")                                                                \
  OP(fma_peak, "() -> float")

#define DEFINE(name, schema) m.def(#name schema);
#define IMPLEMENT(name, schema) m.impl(#name, TORCH_BOX(&name));
STABLE_TORCH_LIBRARY(_kge_kernels_cpu, m){
    FOR_EACH_OP(DEFINE)} STABLE_TORCH_LIBRARY_IMPL(_kge_kernels_cpu, CompositeExplicitAutograd, m) {
  FOR_EACH_OP(IMPLEMENT)
}

}  // namespace kge

// An empty module: importing it loads the library, which registers the ops.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  return PyModule_Create(&module);
}
