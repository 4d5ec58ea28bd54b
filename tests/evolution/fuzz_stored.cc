// A libFuzzer target. The first byte picks an op and a form; the rest is decoded. Whatever decodes
// must encode, and must come back from those bytes as the same bytes.
#include <cstdlib>
#include <string>

#include "opweld/stored.h"

namespace {

std::string encode(const opweld_function* function, const opweld_attrs* attrs) {
  opweld_request request{};
  request.struct_size = sizeof request;
  request.attr_count = opweld_function_op(function)->attr_count;
  request.attrs = opweld_attrs_values(attrs);
  const void* bytes;
  size_t size;
  if (opweld_encode(function, &request, &bytes, &size)) abort();
  return std::string(static_cast<const char*>(bytes), size);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static opweld_library library = *opweld_entry_v1();
  library.error = nullptr;  // it was built without kernels
  static const opweld_module* module = opweld_adopt(&library, "the fuzzer");
  if (size == 0) return 0;
  const opweld_function* function =
      opweld_find(module, library.ops[data[0] / 2 % library.op_count]->name);
  if (!function) abort();

  opweld_attrs *first, *second;
  const char* text = reinterpret_cast<const char*>(data + 1);
  if (data[0] % 2 ? opweld_decode_json(function, text, size - 1, &first)
                  : opweld_decode(function, text, size - 1, &first)) {
    if (first || !*opweld_last_error()) abort();
    return 0;
  }
  const std::string bytes = encode(function, first);
  if (opweld_decode(function, bytes.data(), bytes.size(), &second)) abort();
  if (encode(function, second) != bytes) abort();
  opweld_attrs_free(first);
  opweld_attrs_free(second);
  return 0;
}
