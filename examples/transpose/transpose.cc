#include <algorithm>

#include "tiles.ops.h"

// A square's rows in y must stay in the cache until all their columns are written. Rows that lie a
// power of two apart compete for the same few places there, so such shapes want small squares.
template <class T>
void transpose(opweld::Context& ctx, opweld::In<T> x, opweld::Out<T> y,
               const tiles::TransposeAttrs& attrs) {
  if (x.numel() == 0) return;
  const int64_t m = x.size(-2), n = x.size(-1), tile = attrs.tile;
  const int64_t bands = (m + tile - 1) / tile, matrices = x.numel() / (m * n);
  ctx.parallel_for(matrices * bands, 32768 / (tile * n), [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const T* from = &x[band / bands * m * n];
      T* to = &y[band / bands * m * n];
      const int64_t top = band % bands * tile, bottom = std::min(top + tile, m);
      for (int64_t left = 0; left < n; left += tile) {
        for (int64_t i = top; i < bottom; ++i) {
          for (int64_t j = left; j < std::min(left + tile, n); ++j) to[j * m + i] = from[i * n + j];
        }
      }
    }
  });
}

OPWELD_KERNEL(Transpose, CPU, CONTIGUOUS, transpose, float, double);
