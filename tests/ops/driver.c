/* Runs built-in ops without Python, which would be slow under an emulator.
 *
 *   driver LIBRARY CASES RESULTS
 *
 * CASES holds any number of a Header followed by the elements of x. RESULTS gets the elements of
 * each output. The instruction set that the library chose is printed.
 *
 * Every case runs with its tensors just after an inaccessible page, just before one, and unaligned.
 */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "opweld/runtime.h"

typedef struct {
  char op[16];
  int64_t code, bits, shape[3];
  double scale;
  int64_t order, transpose;
} Header;

typedef struct {
  char *begin, *end;
} Fenced;

enum { POISON = 0xa5 };

static void require(int condition, const char* otherwise) {
  if (condition) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static Fenced fence(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), size = (bytes / page + 1) * page;
  char* all = mmap(NULL, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(all != MAP_FAILED && !mprotect(all + page, size, PROT_READ | PROT_WRITE), "no memory");
  memset(all + page, POISON, size);
  return (Fenced){all + page, all + page + size};
}

static void release(Fenced memory) {
  const size_t page = sysconf(_SC_PAGESIZE);
  munmap(memory.begin - page, memory.end - memory.begin + 2 * page);
}

static void require_poison(const char* begin, const char* end) {
  for (; begin < end; ++begin) require(*begin == (char)POISON, "it wrote outside its output");
}

static int give_output(void* data, int32_t output, opweld_tensor* tensor) {
  (void)output;
  tensor->data = data;
  return 0;
}

/* Softmax goes along axis 1. Where an op has a second input, that is x too, or its first row. */
static void call(const opweld_module* module, Header* header, void* x, void* y) {
  const int is_softmax = !strncmp(header->op, "Softmax", 7),
            is_norm = !strcmp(header->op, "RmsNorm");
  const opweld_dtype dtype = {(uint8_t)header->code, (uint8_t)header->bits, 1};
  opweld_tensor tensor = {x, {OPWELD_DEVICE_CPU, 0}, 3, dtype, header->shape, NULL, 0};
  opweld_tensor row = {x, {OPWELD_DEVICE_CPU, 0}, 1, dtype, header->shape + 2, NULL, 0};
  const opweld_arg inputs[] = {{&tensor, 1}, {is_norm ? &row : &tensor, 1}};
  const opweld_value attrs[] = {is_softmax ? opweld_int(1) : opweld_float(header->scale),
                                opweld_int(header->order), opweld_bool(header->transpose)};
  const opweld_function* op = opweld_find(module, header->op);
  require(op != NULL, opweld_last_error());
  const opweld_request request = {.struct_size = sizeof request,
                                  .inputs = inputs,
                                  .input_count = opweld_function_op(op)->input_count,
                                  .attrs = attrs,
                                  .attr_count = header->order ? 3 : 1,
                                  .host = y,
                                  .allocate = give_output};
  const opweld_status status = opweld_call(op, &request);
  require(status == OPWELD_OK, opweld_last_error());
}

int main(int argc, char** argv) {
  require(argc == 4, "usage: driver LIBRARY CASES RESULTS");
  const opweld_module* module = opweld_open(argv[1]);
  require(module != NULL, opweld_last_error());
  FILE *cases = fopen(argv[2], "rb"), *results = fopen(argv[3], "wb");
  require(cases && results, "cannot open the files");

  for (Header header; fread(&header, sizeof header, 1, cases) == 1;) {
    const size_t bytes = header.shape[0] * header.shape[1] * header.shape[2] * header.bits / 8;
    const Fenced x = fence(bytes), first = fence(bytes), second = fence(bytes);
    require(fread(x.begin, 1, bytes, cases) == bytes, "a case is cut short");
    call(module, &header, x.begin, first.begin);
    call(module, &header, memmove(x.end - bytes, x.begin, bytes), second.end - bytes);
    require(!memcmp(first.begin, second.end - bytes, bytes), "the run at the far end differs");

    require_poison(first.begin + bytes, first.end);
    require_poison(second.begin, second.end - bytes);

    /* Whole rows that end at a page are aligned too, so a third output lies one element off. */
    const size_t element = header.bits / 8;
    const Fenced third = fence(bytes + element);
    call(module, &header, x.end - bytes, third.begin + element);
    require(!memcmp(first.begin, third.begin + element, bytes), "the unaligned run differs");
    require_poison(third.begin, third.begin + element);
    require_poison(third.begin + element + bytes, third.end);

    require(fwrite(first.begin, 1, bytes, results) == bytes, "cannot write a result");
    release(x), release(first), release(second), release(third);
  }
  puts(opweld_module_library(module)->isa);
  return fclose(results) != 0;
}
