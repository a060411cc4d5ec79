// The last pass over the nodes: it adds up their messages and their self-loops.
#pragma once

#include "relation_window.h"

namespace kge::KGE_TARGET {

class SelfLoops {
 public:
  // `more` holds further messages, or is null.
  SelfLoops(const SelfLoop& loop, const NodeTables& tables, const Table& more, bool backward)
      : loop_(loop), tables_(tables), more_(more), backward_(backward), d_(tables.x.width), blocks_(d_, d_) {}

  void run() const {
    const int64_t count = tables_.x.rows;
    const int workers = workers_for(ceil_div(count, kRows), 1.0 * count * blocks_.size);
    // Each worker's gradient of the weight, and after it that of the bias.
    std::vector<Buffer> buffers(workers);
    const int64_t size = blocks_.size + blocks_.stride;
    in_parallel(workers, [&](int worker) {
      T* grads = backward_ ? buffers[worker].zeros(1, size).data : nullptr;
      pass(share(count, worker, workers), grads);
    });
    for (Buffer& buffer : buffers) {
      if (loop_.weight.grad.data)
        blocks_.add_unpadded(matrix(loop_.weight.grad).data, buffer.reserve(size), false);
      if (loop_.bias.grad.data)
        add_row(matrix(loop_.bias.grad).data, buffer.reserve(size) + blocks_.size, d_);
    }
  }

 private:
  static constexpr int64_t kRows = 15 * kTileRows;

  void pass(Range own, T* grads) const {
    const int64_t stride = blocks_.stride;
    Buffer buffers[6];
    T *weight = buffers[0].zeros(1, blocks_.size).data, *bias = buffers[1].zeros(1, d_).data;
    blocks_.pad(weight, view_rows(loop_.weight.table, {}, 0, 1, buffers[2]).data, !backward_);
    if (loop_.bias.table.data && !backward_) read_row(bias, loop_.bias.table, 0);
    const Matrix products = buffers[3].reserve(kRows, d_), scaled = buffers[4].reserve(kRows, d_),
                 inputs = buffers[5].zeros(kRows, d_);
    for (int64_t first = own.begin; first < own.end; first += kRows) {
      const int64_t count = std::min(kRows, own.end - first);
      if (backward_) scale_grads(scaled, first, count, grads + blocks_.size);
      const Matrix from = backward_ ? scaled : matrix(tables_.from).from_row(first);
      if (tables_.to.data) {
        gemm(count, stride, d_, {from}, {weight, stride}, products, Write::kAssign);
        add_products(products, bias, first, count);
      }
      if (loop_.weight.grad.data) {
        for (int64_t i = 0; i < count; ++i) copy_row(inputs[i], matrix(tables_.x)[first + i], d_);
        gemm(d_, stride, count, transposed(scaled), inputs, {grads, stride}, Write::kAdd);
      }
    }
  }

  // Also sums them up, for the bias.
  void scale_grads(Matrix scaled, int64_t first, int64_t count, T* bias_grad) const {
    for (int64_t i = 0; i < count; ++i) {
      const T* grad = matrix(tables_.from)[first + i];
      const T* scales = loop_.scales.data ? matrix(loop_.scales)[first + i] : nullptr;
      T* to = scaled[i];
      along(d_, [&](auto at) KGE_LAMBDA {
        store(to + at.at, scales ? at.load(grad) * at.load(scales) : at.load(grad));
      });
    }
    for (int64_t j = 0; j < d_; j += kLanes) {
      Vec sum{};
      for (int64_t i = 0; i < count; ++i) sum += load(scaled[i] + j);
      store(bias_grad + j, load(bias_grad + j) + sum);
    }
  }

  void add_products(Matrix products, const T* bias, int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      const T *product = products[i], *more = more_.data ? matrix(more_)[first + i] : nullptr;
      const T* scales = loop_.scales.data && !backward_ ? matrix(loop_.scales)[first + i] : nullptr;
      T* to = matrix(tables_.to)[first + i];
      along(d_, [&](auto at) KGE_LAMBDA {
        Vec value = load(product + at.at) + load(bias + at.at);
        if (scales) value *= at.load(scales);
        at.add(to, more ? value + at.load(more) : value);
      });
    }
  }

  const SelfLoop& loop_;
  const NodeTables tables_;
  const Table more_;
  const bool backward_;
  const int64_t d_;
  const BlockDiagonal blocks_;
};

}  // namespace kge::KGE_TARGET
