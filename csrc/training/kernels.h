// The entry points of the kernels around the scores: the sampled loss, optimiser steps and constraints.
// kge_kernels/ops/sampled_loss.py and updates.py say what they compute.
#pragma once

#include "../kernels.h"

namespace kge {

// Scores and their gradients have a row for each query. Those of the true answers have one column.
struct SampledLossArgs {
  Table true_scores, scores, true_grads, grads;
  Ids answers, negatives;
  bool shared;
  Csr known;
  std::string loss;
  double margin, temperature;
};

// The state has the compute type. Row i of `grads` belongs to row ids[i] of the table.
struct UpdateArgs {
  Table table, first_state, second_state, grads;
  Ids ids;
  std::string rule;
  double rate, eps, beta1, beta2, weight_decay;
  bool maximize;
};

struct ConstraintArgs {
  Table table;
  Ids ids;
  int64_t count;
  std::string constraint;
  double first, second;
};

struct TrainingKernels {
  void (*sampled_loss)(const SampledLossArgs&, void* losses);
  void (*update_rows)(const UpdateArgs&);
  void (*constrain_rows)(const ConstraintArgs&);
};

}  // namespace kge
