// What the core's own files share.
#ifndef OPWELD_CORE_INTERNAL_H_
#define OPWELD_CORE_INTERNAL_H_

#include <string>
#include <vector>

#include "opweld/detail/text.h"
#include "opweld/runtime.h"

struct opweld_function {
  const opweld_op* op;
  std::string name;  // package.Op
  std::vector<const opweld_kernel*> kernels;
};

struct opweld_module {
  const opweld_library* library;
  std::vector<opweld_function> functions;
};

namespace opweld::core {

using detail::text;
using detail::Text;

class Arena;

// Ends a call. It never leaves the core.
struct Failure {
  opweld_status status;
  std::string message;
};

template <class... Parts>
[[noreturn]] OPWELD_DETAIL_COLD void fail(opweld_status status, const Parts&... parts) {
  const Text message = text(parts...);
  throw Failure{status, std::string(message.data(), message.size())};
}

void set_last_error(const Text& message);

// attrs.cc: the request's attributes in the spec's order, typed, with defaults filled in.
const opweld_value* resolve_attrs(const opweld_op& op, const opweld_request& request, Arena& arena);

// dispatch.cc
Text describe_key(int32_t backend, int32_t layout, const opweld_dtype* key, int32_t key_count);
const opweld_kernel* choose_kernel(const opweld_function& function, int32_t backend,
                                   const opweld_dtype* key, bool dense);

// threads.cc: the threads of hosts that have none.
int32_t default_threads(void* host);
void default_parallel_for(void* host, int64_t count, int64_t grain, opweld_task task, void* closure);

}  // namespace opweld::core

#endif  // OPWELD_CORE_INTERNAL_H_
