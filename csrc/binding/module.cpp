// The kernels as the Python module kge_kernels._C. It uses Python's limited API, and no header of torch.
#include "arguments.h"
#include "instruction_sets.h"
#include "process.h"

namespace kge {
namespace {

const Kernels& kernels_for(const Tensor& tensor) {
  const InstructionSet& set = *chosen_instruction_set();
  return *(tensor.dtype == dtypes.float64 ? set.for_double : set.for_float);
}

const TrainingKernels& training_kernels_for(const Tensor& tensor) {
  const InstructionSet& set = *chosen_instruction_set();
  return *(tensor.dtype == dtypes.float64 ? set.training_double : set.training_float);
}

// The argument lists that an op shares with its backward: their parameters, and their conversion.
#define LOSS_PARAMETERS \
  const Sweep &x, Tensor spans, Tensor members, const std::string &link, double on, double off
#define LOSS_ARGS \
  call.sweep(x), { csr(call, spans, members, x.count()), link == "softmax", on, off }

#define MESSAGE_PARAMETERS                                                                         \
  Tensor x, Tensor matrices, Optional coefficients, Tensor relations, Tensor starts, Tensor nodes, \
      Tensor weights, int64_t count, Optional loop, Optional bias, Optional scales
#define MESSAGE_ARGS                                                            \
  {call.operand(x),                                                             \
   call.operand(matrices),                                                      \
   call.weights(coefficients),                                                  \
   {call.weights(loop), call.weights(bias), scales ? table(*scales) : Table{}}, \
   count,                                                                       \
   bundles(call, relations, starts, nodes, weights, count, x.sizes[0])}

#define CONVE_PARAMETERS                                                                                  \
  Tensor heads, Tensor relations, Tensor filters, Tensor dense, Optional head_ids, Optional relation_ids, \
      const std::vector<int64_t>&sizes
#define CONVE_ARGS                                                                                    \
  {                                                                                                   \
    call.operand(heads, "head_ids", head_ids), call.operand(relations, "relation_ids", relation_ids), \
        call.operand(filters), call.operand(dense), head_ids.value_or(heads).sizes[0], {              \
      sizes.at(0), sizes.at(1), sizes.at(2), sizes.at(3), sizes.at(4), sizes.at(5), sizes.at(6)       \
    }                                                                                                 \
  }

#define GRADIENTS const Tensors &grads, const Slots &slots

// One limit for all ids, or one for each column.
void check_ids(Tensor ids, const std::vector<int64_t>& limits) {
  const int64_t step = ids.strides[1] * (ids.dtype == dtypes.int32 ? 4 : 8);
  if (limits.size() > 1) ids.dimensions = ids.sizes[1] = ids.strides[1] = 1;
  for (const int64_t limit : limits) {
    Call().ids("ids", ids, limit);
    ids.data = static_cast<char*>(ids.data) + step;
  }
}

void fold(Tensor out, const Tensors& operands, const Optionals& ids, const std::string& program) {
  Call call;
  kernels_for(out).fold(call.fold(operands, "ids", ids, program), result(out));
}

void fold_backward(GRADIENTS, Tensor grad, const Tensors& operands, const Optionals& ids,
                   const std::string& program) {
  Call call(grads, slots);
  kernels_for(grad).fold_backward(call.fold(operands, "ids", ids, program), table(grad));
}

void paired(Tensor out, const Pairs& x) {
  Call call;
  kernels_for(out).paired(call.pairs(x), result(out));
}

void paired_backward(GRADIENTS, Tensor grad, const Pairs& x) {
  Call call(grads, slots);
  kernels_for(grad).paired_backward(call.pairs(x), table(grad));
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
                                  call.ids("relation_ids", relation_ids, out.sizes[0]),
                                  x_ids.value_or(x).sizes[0], slices, result(out));
}

void core_gradients(GRADIENTS, Tensor x, Tensor y, Optional x_ids, Optional y_ids, Tensor relations,
                    Tensor core, Optional relation_ids) {
  Call call(grads, slots);
  const Operand by_row = call.operand(relations, "relation_ids", relation_ids), shared = call.operand(core);
  kernels_for(x).core_gradients(call.operand(x, "x_ids", x_ids), call.operand(y, "y_ids", y_ids), by_row,
                                shared, x_ids.value_or(x).sizes[0]);
}

void spectrum(Tensor out, Tensor x, Optional ids, bool adjoint) {
  Call call;
  kernels_for(out).spectrum(call.operand(x, "ids", ids), adjoint, result(out));
}

void conve_layers(Tensor out, CONVE_PARAMETERS) {
  Call call;
  kernels_for(out).conve_layers(CONVE_ARGS, result(out));
}

void conve_layers_backward(GRADIENTS, Tensor grad, CONVE_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).conve_layers_backward(CONVE_ARGS, table(grad));
}

void propagate(Tensor out, MESSAGE_PARAMETERS) {
  Call call;
  kernels_for(out).propagate(MESSAGE_ARGS, result(out));
}

void propagate_backward(GRADIENTS, Tensor grad, MESSAGE_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).propagate_backward(MESSAGE_ARGS, table(grad));
}

void sweep(Tensor out, const Sweep& x) {
  Call call;
  kernels_for(out).sweep(call.sweep(x), result(out));
}

void sweep_backward(GRADIENTS, Tensor grad, const Sweep& x) {
  Call call(grads, slots);
  kernels_for(grad).sweep_backward(call.sweep(x), table(grad));
}

void sweep_rank(Tensor counts, Tensor any_nan, const Sweep& x, Tensor targets, Optional spans,
                Optional members, int64_t competitors) {
  Call call;
  *static_cast<bool*>(any_nan.data) =
      kernels_for(x.queries).sweep_rank(call.sweep(x), call.ids("targets", targets, x.count()),
                                        csr(call, spans, members, x.count()), competitors, integers(counts));
}

void sweep_topk(Tensor values, Tensor ids, Tensor any_nan, const Sweep& x, Optional spans, Optional members,
                Optional floor) {
  Call call;
  *static_cast<bool*>(any_nan.data) =
      kernels_for(values).sweep_topk(call.sweep(x), csr(call, spans, members, x.count()),
                                     floor ? floor->data : nullptr, table(values), integers(ids));
}

void sweep_loss(Tensor losses, Tensor normalizers, LOSS_PARAMETERS) {
  Call call;
  kernels_for(losses).sweep_loss(LOSS_ARGS, losses.data, normalizers.data);
}

void sweep_loss_backward(GRADIENTS, Tensor grad, Tensor normalizers, LOSS_PARAMETERS) {
  Call call(grads, slots);
  kernels_for(grad).sweep_loss_backward(LOSS_ARGS, call.reals(grad), call.reals(normalizers));
}

void sweep_loss_gradients(Tensor total, GRADIENTS, LOSS_PARAMETERS, int64_t divisor) {
  Call call(grads, slots);
  const auto run = [&]<class Real>(Real* sum) {
    std::vector<Real> losses(x.queries.sizes[0], 1.0 / divisor);
    kernels_for(total).sweep_loss_gradients(LOSS_ARGS, losses.data());
    *sum = std::accumulate(losses.begin(), losses.end(), 0.0) / divisor;
  };
  total.dtype == dtypes.float64 ? run(static_cast<double*>(total.data))
                                : run(static_cast<float*>(total.data));
}

void sampled_loss(Tensor losses, Tensor true_grads, Tensor grads, Tensor true_scores, Tensor scores,
                  Tensor answers, Tensor negatives, Optional spans, Optional members, const std::string& loss,
                  double margin, double temperature) {
  Call call;
  training_kernels_for(losses).sampled_loss(
      {table(true_scores), table(scores), table(true_grads), result(grads),
       call.ids("answers", answers, INT64_MAX), call.ids("negatives", negatives, INT64_MAX),
       negatives.dimensions == 1, csr(call, spans, members, INT64_MAX), loss, margin, temperature},
      losses.data);
}

void update_rows(Tensor rows, Tensors state, Optional ids, Tensor grads, const std::string& rule, double rate,
                 double eps, double beta1, double beta2, double weight_decay, bool maximize) {
  state.resize(2);
  training_kernels_for(rows).update_rows({table(rows), table(state[0]), table(state[1]), table(grads),
                                          Call().ids("ids", ids, rows.sizes[0]), rule, rate, eps, beta1,
                                          beta2, weight_decay, maximize});
}

void constrain_rows(Tensor rows, Optional ids, const std::string& constraint, double first, double second) {
  training_kernels_for(rows).constrain_rows({table(rows), Call().ids("ids", ids, rows.sizes[0]),
                                             ids.value_or(rows).sizes[0], constraint, first, second});
}

void use_huge_pages(int64_t address, int64_t bytes) {
  ask_for_huge_pages(reinterpret_cast<void*>(address), bytes);
}

std::string instruction_set() { return chosen_instruction_set().load()->name; }
void use_instruction_set(const std::string& name) { chosen_instruction_set() = find_instruction_set(name); }
double fma_peak() { return chosen_instruction_set().load()->for_float->fma_peak(); }

void use_threads(int64_t parallel_for, int64_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

template <auto kFunction>
PyMethodDef method(const char* name) {
  const auto enter = +[](PyObject*, PyObject* const* given, Py_ssize_t count) {
    return call<Running>(kFunction, given, count);
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)), METH_FASTCALL, nullptr};
}

#define METHOD(name) method<name>(#name)
PyMethodDef methods[] = {METHOD(check_ids),
                         METHOD(constrain_rows),
                         METHOD(conve_layers),
                         METHOD(conve_layers_backward),
                         METHOD(fma_peak),
                         METHOD(fold),
                         METHOD(fold_backward),
                         METHOD(instruction_set),
                         METHOD(instruction_set_names),
                         METHOD(paired),
                         METHOD(paired_backward),
                         METHOD(propagate),
                         METHOD(propagate_backward),
                         METHOD(relation_matmul),
                         METHOD(relation_outer),
                         METHOD(sampled_loss),
                         METHOD(spectrum),
                         METHOD(core_gradients),
                         METHOD(sweep),
                         METHOD(sweep_backward),
                         METHOD(sweep_loss),
                         METHOD(sweep_loss_backward),
                         METHOD(sweep_loss_gradients),
                         METHOD(sweep_rank),
                         METHOD(sweep_topk),
                         METHOD(update_rows),
                         METHOD(use_huge_pages),
                         METHOD(use_instruction_set),
                         METHOD(use_threads),
                         {}};

}  // namespace
}  // namespace kge

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "_C", nullptr, -1, kge::methods, nullptr, nullptr, nullptr, nullptr};
  PyObject* torch = PyImport_ImportModule("torch");
  if (!torch) return nullptr;
  const auto dtype = [&](const char* name) { return PyObject_GetAttrString(torch, name); };
  kge::dtypes = {dtype("float64"), dtype("bfloat16"), dtype("float16"), dtype("int32")};
  return PyModule_Create(&module);
}
