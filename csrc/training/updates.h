// Optimiser steps and constraints.
#pragma once

#include "../simd/norms.h"
#include "kernels.h"
#include "touched_rows.h"

namespace kge::KGE_TARGET {

inline void update_rows(const UpdateArgs& args) {
  const Table &table = args.table, &grads = args.grads;
  const int64_t width = table.width;
  const bool sgd = args.rule == "sgd", adam = args.rule == "adam", rowwise = args.rule == "rowwise_adagrad";
  const T sign = args.maximize ? -1 : 1, rate = args.rate, eps = args.eps, decay = args.weight_decay;
  const T first_share = 1 - args.beta1, second_share = 1 - args.beta2;

  const auto step = [=](T* row, const T* grad, T* first, T* second) KGE_LAMBDA {
    const auto gradient = [=](auto at) KGE_LAMBDA {
      return decay ? fma(splat(decay), at.load(row), sign * at.load(grad)) : sign * at.load(grad);
    };
    const auto move = [=](auto at, Vec by) KGE_LAMBDA { at.store(row, fma(splat(-rate), by, at.load(row))); };
    if (sgd) return along(width, [&](auto at) KGE_LAMBDA { move(at, gradient(at)); });
    if (rowwise) {
      const auto add = [&](Vec sum, auto at) KGE_LAMBDA { return add_square(sum, gradient(at)); };
      *first += sum_along(width, add)[0] / width;
      const T inverse = 1 / (std::sqrt(*first) + eps);
      return along(width, [&](auto at) KGE_LAMBDA { move(at, gradient(at) * inverse); });
    }
    along(width, [&](auto at) KGE_LAMBDA {
      const Vec g = gradient(at), old = at.load(first);
      const Vec now = adam ? fma(splat(first_share), g - old, old) : add_square(old, g);
      at.store(first, now);
      if (!adam) return move(at, g / (sqrt(now) + eps));
      const Vec square = fma(splat(second_share), g * g - at.load(second), at.load(second));
      at.store(second, square);
      move(at, now / (sqrt(square) + eps));
    });
  };
  each_touched_row(
      table, args.ids, grads.rows,
      [&](const Touch& touch) KGE_LAMBDA {
        prefetch(grads, touch.position);
        if (!sgd) prefetch(args.first_state, touch.row);
        if (adam) prefetch(args.second_state, touch.row);
      },
      [&](const Touch* touches, int64_t count, Matrix scratch) KGE_LAMBDA {
        const T* grad = count == 1 ? view_row(grads, touches->position, scratch[0]) : scratch[0];
        if (count > 1) read_row(scratch[0], grads, touches->position);
        for (int64_t i = 1; i < count; ++i)
          add_row(scratch[0], view_row(grads, touches[i].position, scratch[1]), width);
        change_row(table, touches->row, scratch[1], [&](T* row) KGE_LAMBDA {
          step(row, grad, sgd ? nullptr : matrix(args.first_state)[touches->row],
               adam ? matrix(args.second_state)[touches->row] : nullptr);
        });
      });
}

inline void constrain_rows(const ConstraintArgs& args) {
  const int64_t width = args.table.width;
  const Vec smallest = splat(1e-12), first = splat(args.first), second = splat(args.second);
  const auto each_row = [&](const auto& change) {
    each_touched_row(
        args.table, args.ids, args.count, [](const Touch&) {},
        [&](const Touch* touch, int64_t, Matrix scratch)
            KGE_LAMBDA { change_row(args.table, touch->row, scratch[0], change); });
  };
  if (args.constraint == "clamp") {
    return each_row([&](T* row) KGE_LAMBDA {
      along(width, [&](auto at) KGE_LAMBDA { at.store(row, min(second, max(first, at.load(row)))); });
    });
  }
  if (args.constraint == "unit_modulus") {
    return each_row([&](T* row) KGE_LAMBDA {
      along<Complex>(width, [&](auto at) KGE_LAMBDA {
        const Complex z = at.load(row);
        const Vec size = max(smallest, abs(z));
        at.store(row, Complex{z.re / size, z.im / size});
      });
    });
  }
  const bool unit = args.constraint == "unit_norm";
  with_norm(args.first, false, [&](const auto& norm) {
    each_row([&](T* row) KGE_LAMBDA {
      const Vec size = -norm_score<Vec>(norm, width, [&](auto at) KGE_LAMBDA { return at.load(row); });
      const Vec divisor = max(unit ? smallest : splat(1), size / second);
      if (divisor[0] != 1) along(width, [&](auto at) KGE_LAMBDA { at.store(row, at.load(row) / divisor); });
    });
  });
}

}  // namespace kge::KGE_TARGET
