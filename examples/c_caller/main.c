/* Calls demo.Rescale from plain C. It is validated just as it is in Python.
 *
 *   opweld build examples/rescale -o libdemo.so
 *   opweld flags | xargs cc examples/c_caller/main.c -o rescale
 *   ./rescale libdemo.so 2.0 linear
 */
#include <stdio.h>
#include <stdlib.h>

#include "opweld/runtime.h"

typedef struct {
  float* data;
  int64_t count;
} result;

/* opweld works out each output's dtype and shape; the memory is ours. */
static int allocate(void* host, int32_t output, opweld_tensor* tensor) {
  result* y = host;
  (void)output;
  y->count = 1;
  for (int d = 0; d < tensor->ndim; ++d) y->count *= tensor->shape[d];
  tensor->data = y->data = malloc(y->count * (tensor->dtype.bits / 8) + 1);
  return tensor->data == NULL;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s LIBRARY SCALE MODE\n", argv[0]);
    return 2;
  }
  const opweld_function* rescale = opweld_find(opweld_open(argv[1]), "Rescale");

  float data[] = {1, 2, 3, 4};
  int64_t shape[] = {2, 2};
  opweld_tensor x = {.data = data,
                     .device = {OPWELD_DEVICE_CPU, 0},
                     .ndim = 2,
                     .dtype = {OPWELD_CODE_FLOAT, 32, 1},
                     .shape = shape};
  opweld_arg inputs[] = {{&x, 1}};
  const char* names[] = {"scale", "mode"}; /* bias takes its default */
  opweld_value attrs[] = {opweld_float(atof(argv[2])), opweld_string(argv[3])};

  result y = {NULL, 0};
  opweld_request request = {.struct_size = sizeof request,
                            .inputs = inputs,
                            .input_count = 1,
                            .attrs = attrs,
                            .attr_names = names,
                            .attr_count = 2,
                            .host = &y,
                            .allocate = allocate};
  const opweld_status status = opweld_call(rescale, &request);
  if (status == OPWELD_OK) {
    for (int64_t i = 0; i < y.count; ++i) printf("%g%c", y.data[i], i + 1 < y.count ? ' ' : '\n');
  } else {
    fprintf(stderr, "%s\n", opweld_last_error());
  }
  free(y.data);
  return status != OPWELD_OK;
}
