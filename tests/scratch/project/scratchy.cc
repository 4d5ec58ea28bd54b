#include <stdlib.h>

#include "scratchy.ops.h"

void take(opweld::Context& ctx, opweld::In<float>, opweld::Out<int64_t> y,
          const scratchy::TakeAttrs& attrs) {
  ctx.parallel_for(attrs.count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      unsigned char* block = ctx.scratch<unsigned char>(attrs.bytes);
      y[2 * i] = int64_t(block);
      y[2 * i + 1] = attrs.bytes ? block[0] : 0;
      __builtin_memset(block, 1, attrs.bytes);
      if (attrs.stray) block[attrs.stray] = 1;
    }
  });
  if (attrs.leave) exit(0);
}

OPWELD_KERNEL(Take, CPU, CONTIGUOUS, take);
