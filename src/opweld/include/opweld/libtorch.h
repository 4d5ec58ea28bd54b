/* Ops in a libtorch program that has no Python. Link hosts/torch/libopweld_torch.so. */
#ifndef OPWELD_LIBTORCH_H_
#define OPWELD_LIBTORCH_H_

#include "opweld/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gives torch's dispatcher every version of a built library's ops, with no gradients. Call it
 * before loading a model; any thread may, any number of times. Returns NULL, or why it failed,
 * which is valid until the thread's next failure. */
OPWELD_EXPORT const char* opweld_torch_register(const char* path);

#ifdef __cplusplus
}
#endif

#endif /* OPWELD_LIBTORCH_H_ */
