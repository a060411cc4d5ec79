// The Fourier transform of short real rows, as matrix products.
//
// The odd frequencies of a row are those of the difference of its halves. The even ones are the transform of
// their sum, which is halved in turn. That takes about a third of the d^2 terms.
#pragma once

#include <numbers>

#include "../common/workers.h"
#include "gemm.h"

namespace kge::KGE_TARGET {

class Spectrum {
 public:
  Spectrum(int64_t d, bool adjoint) : d_(d), adjoint_(adjoint) {
    constexpr int64_t kShortest = 32;
    std::vector<double> cosines(d), sines(d);
    for (int64_t j = 0; j < d; ++j) {
      cosines[j] = std::cos(2 * std::numbers::pi * j / d);
      sines[j] = std::sin(2 * std::numbers::pi * j / d);
    }
    const double scales[] = {std::cbrt(1.0 / d), std::cbrt(2.0 / d)};
    for (int64_t n = d, column = 0, halved = true; halved; n /= 2) {
      halved = n % 2 == 0 && n >= kShortest;
      const int64_t frequencies = halved ? (n / 2 + 1) / 2 : n / 2 + 1;
      Stage& stage = stages_.emplace_back(Stage{{halved * n / 2, n}, {column, column + 2 * frequencies}});
      const int64_t inputs = stage.signal.size();
      column = stage.spectrum.end;
      const Matrix m = stage.matrix = adjoint ? stage.buffer.reserve(2 * frequencies, inputs)
                                              : stage.buffer.reserve(inputs, 2 * frequencies);
      const int64_t along_signal = adjoint ? 1 : m.stride, along_spectrum = adjoint ? m.stride : 1;
      for (int64_t i = 0; i < frequencies; ++i) {
        const int64_t k = (halved ? 2 * i + 1 : i) * (d / n);
        const double scale = scales[2 * k % d != 0];
        for (int64_t j = 0, angle = 0; j < inputs; ++j, angle += angle + k < d ? k : k - d) {
          T* entry = m.data + j * along_signal + 2 * i * along_spectrum;
          entry[0] = static_cast<T>(scale * cosines[angle]);
          entry[along_spectrum] = static_cast<T>(-scale * sines[angle]);
        }
      }
    }
  }

  void operator()(const Operand& x, Range rows, Matrix out, Buffer& buffer) const {
    const int64_t count = rows.size();
    if (adjoint_) {
      const Matrix spectra = view_rows(x.table, x.ids, rows.begin, count, buffer);
      for (const Stage& stage : stages_) {
        gemm(count, stage.signal.size(), stage.spectrum.size(), {spectra.from_column(stage.spectrum.begin)},
             stage.matrix, out.from_column(stage.signal.begin), Write::kAssign);
      }
      for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) mix_halves(out, count, *stage);
      return;
    }
    const Matrix signals = buffer.reserve(count, d_);
    for (int64_t i = 0; i < count; ++i) {
      if (i + kLookAhead < count) prefetch(x.table, x.ids[rows.begin + i + kLookAhead]);
      read_row(signals[i], x.table, x.ids[rows.begin + i]);
    }
    for (const Stage& stage : stages_) {
      mix_halves(signals, count, stage);
      gemm(count, stage.spectrum.size(), stage.signal.size(), {signals.from_column(stage.signal.begin)},
           stage.matrix, out.from_column(stage.spectrum.begin), Write::kAssign);
    }
  }

 private:
  // One product, between these columns of the two sides.
  struct Stage {
    Range signal, spectrum;
    Buffer buffer = {};
    Matrix matrix = {};
  };

  // The sum of the halves takes the place of the first, and their difference that of the second.
  static void mix_halves(Matrix rows, int64_t count, const Stage& stage) {
    for (int64_t i = 0; i < count; ++i) {
      T *const first = rows[i], *const second = first + stage.signal.begin;
      along(stage.signal.begin, [&](auto at) KGE_LAMBDA {
        const Vec a = at.load(first), b = at.load(second);
        at.store(first, a + b);
        at.store(second, a - b);
      });
    }
  }

  const int64_t d_;
  const bool adjoint_;
  std::vector<Stage> stages_;
};

inline void spectrum(const Operand& x, bool adjoint, const Table& out) {
  constexpr int64_t kRowsAtOnce = 8 * kTileRows;
  const Spectrum transform(adjoint ? out.width : x.table.width, adjoint);
  in_shares(out.rows, out.rows * out.width * (out.width / 3.0), [&](Range own) {
    Buffer buffer;
    for (int64_t i = own.begin; i < own.end; i += kRowsAtOnce)
      transform(x, {i, std::min(own.end, i + kRowsAtOnce)}, matrix(out).from_row(i), buffer);
  });
}

}  // namespace kge::KGE_TARGET
