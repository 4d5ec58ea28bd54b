// The path of every call: validate, infer, pick a kernel, allocate, run.
#include <algorithm>
#include <atomic>

#include "arena.h"
#include "internal.h"
#include "layout.h"

namespace opweld::core {
namespace {

constexpr int64_t kCopyGrain = 1 << 16;

class Call : opweld_context {
 public:
  Call(const opweld_function& function, const opweld_request& request)
      : function_(function), op_(*function.op), request_(request) {
    struct_size = sizeof(opweld_context);
    stream = request.stream;
    opweld_context::fail = &on_fail;
    declare_output = &on_declare_output;
    allocate_output = &on_allocate_output;
    parallel_for = &on_parallel_for;
    threads = &on_threads;
    scratch = [](opweld_context* raw, size_t bytes) { return self(raw).arena_.aligned(bytes); };
  }

  void infer() {
    prepare();
    each_output([&](int32_t i, opweld_tensor& tensor) { request_allocation(i, tensor); });
  }

  void run() {
    prepare();
    bool dense = true;
    each_input([&](int32_t i, opweld_tensor& tensor) {
      if (!tensor.data && numel(tensor) > 0) refuse(op_.inputs[i]->name, " has no data");
      dense &= is_dense(tensor);
    });
    const opweld_kernel& kernel = *choose_kernel(function_, device.type, key, dense);
    each_input([&](int32_t i, opweld_tensor& tensor) {
      if (is_mutable(i)) check_writable(i, tensor, kernel);
    });
    each_output([&](int32_t i, opweld_tensor& tensor) {
      is_unsized(tensor) ? void(++unsized_) : allocate(i, tensor);
    });
    if (request_.before_kernel) request_.before_kernel(request_.host);
    each_input([&](int32_t i, opweld_tensor& tensor) { lay_out(i, tensor, kernel); });

    finish(kernel.run(this, kernel.user_data));
    if (unsized_ == 0) return;
    each_output([&](int32_t i, opweld_tensor& tensor) {
      if (is_unsized(tensor)) {
        core::fail(OPWELD_FAILED, "the kernel did not allocate ", op_.outputs[i]->name);
      }
    });
  }

 private:
  static Call& self(opweld_context* raw) { return *static_cast<Call*>(raw); }

  template <class... Parts>
  [[noreturn]] static void refuse(const Parts&... parts) {
    core::fail(OPWELD_INVALID, parts...);
  }

  template <class Visit>
  static void each(const opweld_arg* args, int32_t count, Visit visit) {
    for (int32_t i = 0; i < count; ++i) {
      for (int64_t k = 0; k < args[i].count; ++k) visit(i, args[i].items[k]);
    }
  }
  template <class Visit>
  void each_input(Visit visit) {
    each(inputs, op_.input_count, visit);
  }
  template <class Visit>
  void each_output(Visit visit) {
    each(outputs, op_.output_count, visit);
  }

  bool is_mutable(int32_t input) const { return op_.inputs[input]->flags & OPWELD_PARAM_MUTABLE; }

  static bool is_unsized(const opweld_tensor& tensor) {
    return std::count(tensor.shape, tensor.shape + tensor.ndim, -1) > 0;
  }

  // ---- Validating ----

  void prepare() {
    if (!request_.allocate && op_.output_count) refuse("the request has no allocate callback");
    take_inputs();
    attrs = resolve_attrs(op_, request_, arena_);
    key = arena_.make<opweld_dtype>(op_.key_count);
    outputs = declared_ = arena_.make<opweld_arg>(op_.output_count);
    std::fill_n(declared_, op_.output_count, opweld_arg{});
    finish(op_.prepare(this, op_.user_data));
  }

  // Works on copies of the caller's descriptions, with strides present and offsets applied.
  void take_inputs() {
    if (request_.input_count > op_.input_count) {
      refuse("takes ", op_.input_count, " inputs, got ", request_.input_count);
    }
    opweld_arg* args = arena_.make<opweld_arg>(op_.input_count);
    const char* first = nullptr;
    for (int32_t i = 0; i < op_.input_count; ++i) {
      const opweld_tensor_param& param = *op_.inputs[i];
      const opweld_arg given = i < request_.input_count ? request_.inputs[i] : opweld_arg{};
      const bool fits = param.flags & OPWELD_PARAM_LIST ? given.count >= 0
                        : given.count == 0              ? param.flags & OPWELD_PARAM_OPTIONAL
                                                        : given.count == 1;
      if (!fits) refuse(param.name, " must be one tensor, got ", given.count);
      args[i] = {arena_.make<opweld_tensor>(given.count), given.count};
      for (int64_t k = 0; k < given.count; ++k) {
        const opweld_tensor& tensor = args[i].items[k] = normalised(param.name, given.items[k]);
        if (!first) first = param.name, device = tensor.device;
        if (tensor.device.type != device.type || tensor.device.index != device.index) {
          refuse(param.name, " must be on the same device as ", first);
        }
      }
    }
    inputs = args;
  }

  opweld_tensor normalised(const char* name, opweld_tensor tensor) {
    if (tensor.ndim < 0 || tensor.ndim > OPWELD_MAX_RANK) {
      refuse(name, " has rank ", tensor.ndim, "; the limit is ", OPWELD_MAX_RANK);
    }
    if (!opweld_dtype_name(tensor.dtype)) {
      refuse(name, " has a dtype that opweld does not support (code ", tensor.dtype.code, ", ",
             tensor.dtype.bits, " bits, ", tensor.dtype.lanes, " lanes)");
    }
    if (!has_sane_sizes(tensor)) refuse(name, " has a negative size, or too many elements");
    const int64_t* strides = tensor.strides;
    tensor.strides = arena_.make<int64_t>(tensor.ndim);
    strides ? void(std::copy_n(strides, tensor.ndim, tensor.strides)) : set_dense_strides(tensor);
    if (tensor.data) tensor.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    tensor.byte_offset = 0;
    if (tensor.device.type == OPWELD_DEVICE_CPU) tensor.device.index = 0;
    return tensor;
  }

  static bool has_sane_sizes(const opweld_tensor& tensor) {
    int64_t bytes = item_size(tensor);
    return std::all_of(tensor.shape, tensor.shape + tensor.ndim, [&](int64_t size) {
      return size == 0 || (size > 0 && !__builtin_mul_overflow(bytes, size, &bytes));
    });
  }

  // ---- Layout ----

  // A write to a copy would be lost, so an inout tensor that would need one is refused.
  void check_writable(int32_t i, const opweld_tensor& tensor, const opweld_kernel& kernel) {
    const char* name = op_.inputs[i]->name;
    has_writes_ = true;
    if (!is_aligned(tensor)) refuse(name, " is written in place, so its data must be aligned");
    if (may_overlap_itself(tensor)) {
      refuse(name, " is written in place, so its elements must not share memory");
    }
    if (kernel.layout == OPWELD_LAYOUT_CONTIGUOUS && !is_dense(tensor)) {
      core::fail(OPWELD_NO_KERNEL, name, " is written in place and is not contiguous, "
                 "but the op has no STRIDED kernel for it");
    }
    if (const char* other = writer_of(tensor)) {
      refuse(name, " and ", other, " are both written in place, so they must not share memory");
    }
  }

  // The name of another inout tensor that shares memory with this one, or null.
  const char* writer_of(const opweld_tensor& tensor) {
    const char* name = nullptr;
    each_input([&](int32_t i, const opweld_tensor& other) {
      if (&other != &tensor && is_mutable(i) && may_overlap(tensor, other)) name = op_.inputs[i]->name;
    });
    return name;
  }

  void lay_out(int32_t i, opweld_tensor& tensor, const opweld_kernel& kernel) {
    const bool wants_dense = kernel.layout == OPWELD_LAYOUT_CONTIGUOUS;
    const bool usable = is_aligned(tensor) && (!wants_dense || is_dense(tensor));
    if (!is_mutable(i) && (!usable || (has_writes_ && writer_of(tensor)))) {
      copy(op_.inputs[i]->name, tensor);
    } else if (wants_dense) {
      set_dense_strides(tensor);  // the stride of a dim of size 1 can be anything
    }
  }

  void copy(const char* name, opweld_tensor& tensor) {
    if (device.type != OPWELD_DEVICE_CPU) {
      core::fail(OPWELD_NO_KERNEL, name, " needs a copy, which opweld can only make on the CPU");
    }
    struct Copy {
      const opweld_tensor& from;
      void* to;
    } job{tensor, arena_.aligned(numel(tensor) * item_size(tensor))};
    if (!job.to) core::fail(OPWELD_NO_MEMORY, "out of memory for a contiguous copy of ", name);
    const opweld_task task = [](int64_t begin, int64_t end, void* closure) {
      gather(static_cast<Copy*>(closure)->from, static_cast<Copy*>(closure)->to, begin, end);
    };
    finish(on_parallel_for(this, numel(tensor), kCopyGrain, task, &job));
    tensor.data = job.to;
    set_dense_strides(tensor);
  }

  // ---- Outputs ----

  void request_allocation(int32_t i, opweld_tensor& tensor) {
    set_dense_strides(tensor);
    if (request_.allocate(request_.host, i, &tensor) != 0) {
      core::fail(OPWELD_NO_MEMORY, "could not allocate ", op_.outputs[i]->name);
    }
  }

  void allocate(int32_t i, opweld_tensor& tensor) {
    request_allocation(i, tensor);
    if (numel(tensor) > 0 && (!tensor.data || !is_aligned(tensor))) {
      core::fail(OPWELD_NO_MEMORY, "no aligned memory was given for ", op_.outputs[i]->name);
    }
  }

  void decide_sizes(int32_t i, opweld_tensor& tensor, int32_t count, const int64_t* sizes) {
    const char* name = op_.outputs[i]->name;
    const int64_t open = std::count(tensor.shape, tensor.shape + tensor.ndim, -1);
    if (in_parallel_) core::fail(OPWELD_FAILED, name, " was allocated inside parallel_for");
    if (open == 0) core::fail(OPWELD_FAILED, name, " was allocated twice");
    if (open != count) core::fail(OPWELD_FAILED, name, " needs ", open, " sizes, got ", count);
    for (int d = 0; d < tensor.ndim; ++d) {
      if (tensor.shape[d] == -1) tensor.shape[d] = *sizes++;
    }
    if (!has_sane_sizes(tensor)) {
      core::fail(OPWELD_FAILED, "the kernel gave ", name, " a negative size, or too many elements");
    }
    allocate(i, tensor);
    --unsized_;
  }

  // ---- The context's callbacks. No exception may leave them. ----

  template <class Body>
  opweld_status guarded(Body body) {
    try {
      body();
    } catch (const Failure& failure) {
      on_fail(this, failure.status, failure.message.data(), failure.message.size());
    } catch (const std::exception& error) {
      on_fail(this, OPWELD_NO_MEMORY, error.what(), strlen(error.what()));
    }
    return status_.load(std::memory_order_relaxed);
  }

  // Turns what an op reported into this call's failure.
  void finish(opweld_status returned) {
    if (const opweld_status status = status_.load()) throw Failure{status, std::move(message_)};
    if (returned != OPWELD_OK) core::fail(returned, "failed without saying why");
  }

  static void on_fail(opweld_context* raw, opweld_status status, const char* message, size_t length) {
    opweld_status first = OPWELD_OK;
    if (!self(raw).status_.compare_exchange_strong(first, status ? status : OPWELD_FAILED)) return;
    try {
      self(raw).message_.assign(message, length);
    } catch (const std::bad_alloc&) {
      // The status alone reports the failure.
    }
  }

  static opweld_status on_declare_output(opweld_context* raw, int32_t output, opweld_dtype dtype,
                                         int32_t ndim, const int64_t* shape) {
    Call& call = self(raw);
    return call.guarded([&] {
      int64_t* numbers = call.arena_.make<int64_t>(2 * ndim);
      std::copy_n(shape, ndim, numbers);
      opweld_arg& arg = call.declared_[output];
      if ((arg.count & (arg.count - 1)) == 0) {  // full: the room is a power of two
        opweld_tensor* grown = call.arena_.make<opweld_tensor>(arg.count ? 2 * arg.count : 1);
        std::copy_n(arg.items, arg.count, grown);
        arg.items = grown;
      }
      arg.items[arg.count++] = {nullptr, call.device, ndim, dtype, numbers, numbers + ndim, 0};
    });
  }

  static opweld_status on_allocate_output(opweld_context* raw, opweld_tensor* output, int32_t count,
                                          const int64_t* sizes) {
    Call& call = self(raw);
    return call.guarded([&] {
      call.each_output([&](int32_t i, opweld_tensor& tensor) {
        if (&tensor == output) call.decide_sizes(i, tensor, count, sizes);
      });
    });
  }

  static opweld_status on_parallel_for(opweld_context* raw, int64_t count, int64_t grain,
                                       opweld_task task, void* closure) {
    Call& call = self(raw);
    if (count <= 0) return call.status_.load(std::memory_order_relaxed);
    if (call.in_parallel_) return call.guarded([&] { task(0, count, closure); });
    grain = std::max<int64_t>(grain, 1);
    call.in_parallel_ = true;
    const auto split = call.request_.parallel_for ? call.request_.parallel_for : default_parallel_for;
    const opweld_status status = call.guarded([&] {
      count <= grain ? task(0, count, closure) : split(call.request_.host, count, grain, task, closure);
    });
    call.in_parallel_ = false;
    return status;
  }

  static int32_t on_threads(opweld_context* raw) {
    const opweld_request& request = self(raw).request_;
    return (request.threads ? request.threads : default_threads)(request.host);
  }

  const opweld_function& function_;
  const opweld_op& op_;
  const opweld_request& request_;
  opweld_arg* declared_ = nullptr;
  int64_t unsized_ = 0;
  bool has_writes_ = false, in_parallel_ = false;
  std::atomic<opweld_status> status_{OPWELD_OK};
  std::string message_;
  Arena arena_;
};

opweld_status enter(const opweld_function* function, const opweld_request* request,
                    void (Call::*step)()) {
  if (!function) return OPWELD_INVALID;  // keeps the reason that opweld_find gave
  try {
    if (!request || !OPWELD_HAS(request, opweld_request, stream)) {
      fail(OPWELD_INVALID, "the request's struct_size is not set");
    }
    // Fields from a newer header are fine only while they are unset.
    const char* bytes = reinterpret_cast<const char*>(request);
    if (std::any_of(bytes + sizeof *request, bytes + request->struct_size, [](char c) { return c; })) {
      fail(OPWELD_INVALID, "the request needs a newer libopweld");
    }
    Call call(*function, *request);
    (call.*step)();
    return OPWELD_OK;
  } catch (const Failure& failure) {
    set_last_error(text(function->name, ": ", failure.message));
    return failure.status;
  } catch (const std::exception&) {
    set_last_error(text(function->name, ": out of memory"));
    return OPWELD_NO_MEMORY;
  }
}

}  // namespace
}  // namespace opweld::core

opweld_status opweld_call(const opweld_function* function, const opweld_request* request) {
  return opweld::core::enter(function, request, &opweld::core::Call::run);
}

opweld_status opweld_infer(const opweld_function* function, const opweld_request* request) {
  return opweld::core::enter(function, request, &opweld::core::Call::infer);
}
