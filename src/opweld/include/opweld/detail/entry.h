// The body of a library's entry point: choosing one of its builds of the kernels.
#ifndef OPWELD_DETAIL_ENTRY_H_
#define OPWELD_DETAIL_ENTRY_H_

#include "opweld/detail/isa.h"
#include "opweld/kernel.h"

namespace opweld::detail {

using Slot = void* const;

// The kernels, built for one instruction set. The link step lays out three runs of pointers for
// each: registrations, static constructors and static destructors. The dynamic loader never sees
// the last two, so nothing runs on a CPU that lacks its instructions.
struct Variant {
  const char* isa;
  Slot* groups;
  Slot* constructors;
  Slot* destructors;
  Slot* end;
};

// The registrations of .cu files, which are built once for all variants. The linker defines these
// if there are any.
extern "C" __attribute__((weak, visibility("hidden"))) Slot __start_opweld_kernels[],
    __stop_opweld_kernels[];

#define OPWELD_DETAIL_DECLARE_VARIANT(isa)                                                         \
  extern "C" __attribute__((visibility("hidden"))) ::opweld::detail::Slot opweld_##isa##_groups[], \
      opweld_##isa##_constructors[], opweld_##isa##_destructors[], opweld_##isa##_end[]
#define OPWELD_DETAIL_VARIANT(isa)                                                        \
  ::opweld::detail::Variant {                                                             \
    #isa, opweld_##isa##_groups, opweld_##isa##_constructors, opweld_##isa##_destructors, \
        opweld_##isa##_end                                                                \
  }

// The runs are separate symbols, which a compiler may assume never meet; so compare as numbers.
template <class Item, class Visit>
void for_each_between(Slot* begin, Slot* end, Visit visit) {
  const volatile uintptr_t bytes = uintptr_t(end) - uintptr_t(begin);
  for (size_t i = 0; i < bytes / sizeof(void*); ++i) visit(reinterpret_cast<Item>(begin[i]));
}

inline opweld_library open_library(const char* package, const char* manifest,
                                   const opweld_op* const* ops, int32_t op_count,
                                   std::initializer_list<Variant> best_first) {
  opweld_library library{sizeof library, nullptr, package, manifest, "", op_count, 0, ops, nullptr};
  const int level = usable_isa_level();
  const Variant* variant = best_first.begin();
  while (variant != best_first.end() && isa_level(variant->isa) > level) ++variant;
  if (variant == best_first.end()) {
    library.error = level < 0 ? kBadIsa
                              : "its kernels need instructions that this CPU lacks, or that "
                                "OPWELD_ISA rules out; `opweld build` makes a library for any CPU";
    return library;
  }
  library.isa = variant->isa;

  try {
    using Hook = void (*)();
    for_each_between<Hook>(variant->constructors, variant->destructors, [](Hook run) { run(); });
    for_each_between<Hook>(variant->destructors, variant->end, [](Hook run) { atexit(run); });

    size_t count = 0;
    const auto each_group = [variant](auto visit) {
      for_each_between<const KernelGroup*>(variant->groups, variant->constructors, visit);
      for_each_between<const KernelGroup*>(__start_opweld_kernels, __stop_opweld_kernels, visit);
    };
    each_group([&](const KernelGroup* group) { count += group->count; });
    const auto** kernels = new const opweld_kernel*[count];
    each_group([&](const KernelGroup* group) {
      for (int i = 0; i < group->count; ++i) kernels[library.kernel_count++] = &group->kernels[i];
    });
    library.kernels = kernels;
  } catch (...) {
    library.error = "a static initialiser threw an exception";
  }
  return library;
}

}  // namespace opweld::detail

#endif  // OPWELD_DETAIL_ENTRY_H_
