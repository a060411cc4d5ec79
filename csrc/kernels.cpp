// All kernels, for the instruction set and compute type that setup.py names in KGE_TARGET and KGE_DOUBLE.
#include "by_relation.h"
#include "conve.h"
#include "conve_gradients.h"
#include "core_gradients.h"
#include "peak.h"
#include "projected_pairs.h"
#include "relation_matmul.h"

namespace kge::KGE_TARGET {

// Constant-initialised: no code of this file may run before the processor is known to support it.
extern const Kernels kKernels;
constexpr Kernels kKernels = {
    fold,
    fold_backward,
    paired_by_relation,
    paired_backward_by_relation,
    relation_matmul,
    relation_outer,
    sweep_by_relation,
    sweep_backward_by_relation,
    sweep_rank_by_relation,
    sweep_topk_by_relation,
    sweep_loss_by_relation,
    sweep_loss_backward_by_relation,
    sweep_loss_gradients_by_relation,
    fma_peak,
    conve::layers,
    conve::layers_backward,
    core_gradients,
};

}  // namespace kge::KGE_TARGET
