#include <stdlib.h>
#include <string.h>

#include <vector>

#include "scratch.ops.h"

void fill(opweld::Context& ctx, opweld::In<float>, opweld::Out<float>,
          const scratch::FillAttrs& attrs) {
  const bool pool = attrs.source == scratch::FillAttrs::Source::pool;
  std::vector<char*> blocks(attrs.count);
  for (char*& block : blocks) {
    block = pool ? ctx.scratch<char>(attrs.bytes) : static_cast<char*>(malloc(attrs.bytes));
    ctx.parallel_for(attrs.bytes, 1 << 20,
                     [&](int64_t begin, int64_t end) { memset(block + begin, 1, end - begin); });
  }
  for (char* block : blocks) free(pool ? nullptr : block);
}

OPWELD_KERNEL(Fill, CPU, CONTIGUOUS, fill);
