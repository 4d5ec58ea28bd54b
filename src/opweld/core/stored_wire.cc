// Reads attributes in protobuf's wire format. spec/wire.py and spec/codec.py describe it, and
// refuse the same bytes in the same words.
#include "stored.h"

namespace opweld::core {
namespace {

using Byte = uint8_t;

struct Field {
  const Byte* tag;
  uint32_t number, wire;
  const Byte *start, *end;  // its value, after any length
};

class Decoder {
 public:
  Decoder(const Byte* data, size_t size, opweld_attrs& memory)
      : begin_(data), end_(data + size), memory_(memory) {}

  void run(const opweld_op& op) {
    const Declared declared = attrs_of(op, version());
    opweld_value* values = unset_values(declared, memory_);
    int32_t i = -1;
    for (const Byte* at = begin_; at < end_;) {
      const Field field = next(at, end_);
      if (field.number == kVersionField) continue;
      if ((i = declared.find(field.number, i + 1)) < 0) {
        skip_reserved(op, declared, field);
        continue;
      }
      const opweld_attr_param& param = declared[i];
      if (values[i].kind != kUnset) bad(field.tag, param.name, " is given twice");
      if (param.flags & OPWELD_PARAM_OPTIONAL) {
        optional(field, param, values[i]);
      } else {
        value(field, param, param.list_depth, values[i]);
      }
    }
    finish(op, declared, values, memory_);
  }

 private:
  template <class... Parts>
  [[noreturn]] OPWELD_DETAIL_COLD void bad(const Byte* at, Parts... problem) const {
    fail(OPWELD_INVALID, "cannot decode byte ", at - begin_, ": ", problem...);
  }

  __attribute__((always_inline)) uint64_t varint(const Byte*& at, const Byte* end) const {
    if (__builtin_expect(at < end && *at < 0x80, 1)) return *at++;
    uint64_t number = 0;
    const ptrdiff_t most = end - at < 10 ? end - at : 10;
    for (ptrdiff_t i = 0; i < most; ++i) {
      number |= uint64_t(at[i] & 0x7f) << 7 * i;
      if (at[i] < (i == 9 ? 2 : 0x80)) return at += i + 1, number;
    }
    bad(at, most < 10 ? "a number is cut short" : "a number has over 64 bits");
  }

  __attribute__((always_inline)) Field next(const Byte*& at, const Byte* end) const {
    const Byte* const first = at;
    const uint64_t tag = varint(at, end), number = tag >> 3, wire = tag & 7;
    if (number - 1 >= kVersionField || (wire > kBytes && wire != kFixed32)) {
      bad(first, "field ", number, " with wire type ", wire, " is not valid");
    }
    const Byte* start = at;
    if (wire == kVarint) {
      varint(at, end);
    } else {
      const uint64_t size = wire == kBytes ? varint(at, end) : wire == kFixed64 ? 8 : 4;
      if (size > uint64_t(end - at)) {
        bad(first, "field ", number, " is cut short: it has ", end - at, " bytes of ", size);
      }
      start = at, at += size;
    }
    return {first, uint32_t(number), uint32_t(wire), start, at};
  }

  uint64_t version() const {
    const Byte* found = nullptr;
    for (const Byte* at = begin_; at < end_;) {
      const Field field = next(at, end_);
      if (field.number != kVersionField) continue;
      if (field.wire != kVarint || found) bad(field.tag, "the version must be one whole number");
      found = field.start;
    }
    if (!found) bad(end_, "the data ends before its version, so it is cut short");
    return varint(found, end_);
  }

  void skip_reserved(const opweld_op& op, const Declared& declared, const Field& field) const {
    for (const int32_t* number = op.reserved_numbers; number && *number; ++number) {
      if (uint32_t(*number) == field.number) return;
    }
    bad(field.tag, "version ", declared.version, " has no field ", field.number,
        "; it may need a newer library");
  }

  void expect(const Field& field, const opweld_attr_param& param, uint32_t wire) const {
    if (field.wire == wire) return;
    bad(field.tag, param.name, " needs wire type ", wire, ", got ", field.wire);
  }

  void optional(const Field& field, const opweld_attr_param& param, opweld_value& out) {
    expect(field, param, kBytes);
    out = {};
    for (const Byte* at = field.start; at < field.end;) {
      const Field inner = next(at, field.end);
      if (inner.number != 1 || out.kind != OPWELD_VALUE_NONE) unexpected(inner, param);
      value(inner, param, param.list_depth, out);
    }
  }

  [[noreturn]] void unexpected(const Field& field, const opweld_attr_param& param) const {
    bad(field.tag, param.name, " holds an unexpected field ", field.number);
  }

  __attribute__((always_inline)) void value(const Field& field, const opweld_attr_param& param,
                                            int depth, opweld_value& out) {
    const uint32_t wire = wire_type(param, depth);
    expect(field, param, wire);
    const Byte* at = field.start;
    out = depth            ? list(at, field.end, param, depth - 1)
          : wire == kBytes ? name_or_text(at, field.end, param)
                           : number(at, field.end, param, param.kind);
  }

  opweld_value list(const Byte* at, const Byte* end, const opweld_attr_param& param, int depth) {
    const uint32_t wire = wire_type(param, depth);
    // No item is shorter: a double, a tag with a length, or one byte of a packed run.
    opweld_value* const items =
        memory_.make<opweld_value>(size_t(end - at) >> (wire == kFixed64 ? 3 : wire == kBytes));
    opweld_value* item = items;
    while (at < end) {
      const Field inner = next(at, end);
      if (inner.number != 1) unexpected(inner, param);
      if (inner.wire != kBytes || wire == kBytes) {
        value(inner, param, depth, *item++);
      } else if (param.kind == OPWELD_VALUE_INT) {
        item = packed<OPWELD_VALUE_INT>(inner, param, item);
      } else if (param.kind == OPWELD_VALUE_FLOAT) {
        item = packed<OPWELD_VALUE_FLOAT>(inner, param, item);
      } else {
        item = packed<OPWELD_VALUE_BOOL>(inner, param, item);
      }
    }
    return opweld_list(items, item - items);
  }

  template <int32_t Kind>
  opweld_value* packed(const Field& field, const opweld_attr_param& param, opweld_value* item) {
    const Byte* const end = field.end;
    for (const Byte* at = field.start; at < end;) *item++ = number(at, end, param, Kind);
    return item;
  }

  __attribute__((always_inline)) opweld_value number(const Byte*& at, const Byte* end,
                                                     const opweld_attr_param& param,
                                                     int32_t kind) const {
    if (kind == OPWELD_VALUE_FLOAT) {
      if (end - at < 8) bad(at, "a number is cut short");
      double real;
      memcpy(&real, at, 8);
      return at += 8, opweld_float(real);
    }
    const Byte* const first = at;
    const uint64_t raw = varint(at, end);
    if (kind == OPWELD_VALUE_INT) return opweld_int(int64_t((raw >> 1) ^ -(raw & 1)));
    if (raw > 1) bad(first, param.name, " must be 0 or 1, got ", raw);
    return opweld_bool(int(raw));
  }

  static bool spells(const Byte* at, const Byte* end, const char* name) {
    while (at < end && *name && *at == Byte(*name)) ++at, ++name;
    return at == end && !*name;
  }

  opweld_value name_or_text(const Byte* at, const Byte* end, const opweld_attr_param& param) {
    if (param.kind == OPWELD_VALUE_ENUM) {
      for (int64_t i = 0; param.members[i]; ++i) {
        if (spells(at, end, param.members[i])) return {OPWELD_VALUE_ENUM, i, 0.0, nullptr};
      }
    } else if (param.kind == OPWELD_VALUE_DTYPE) {
      for (const auto& [dtype, name] : detail::kDTypes) {
        if (spells(at, end, name)) return {OPWELD_VALUE_DTYPE, int64_t(dtype), 0.0, nullptr};
      }
    }
    if (!is_utf8(at, end)) bad(at, param.name, " is not valid UTF-8");
    if (param.kind != OPWELD_VALUE_STRING) {
      const String got(reinterpret_cast<const char*>(at), end - at);
      bad(at, param.name, " cannot be ", detail::Quoted{got}, "; it may need a newer library");
    }
    return {OPWELD_VALUE_STRING, end - at, 0.0, memcpy(memory_.make<char>(end - at), at, end - at)};
  }

  const Byte* const begin_;
  const Byte* const end_;
  opweld_attrs& memory_;
};

}  // namespace

bool is_utf8(const uint8_t* text, const uint8_t* end) {
  while (text < end) {
    if (uint64_t eight;
        end - text >= 8 && (memcpy(&eight, text, 8), !(eight & 0x8080808080808080))) {
      text += 8;
      continue;
    }
    const uint8_t lead = *text++;
    if (lead < 0x80) continue;
    const int more = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
    if (lead < 0xc2 || lead > 0xf4 || end - text < more) return false;
    uint32_t code = lead & (0x3f >> more);
    for (int i = 0; i < more; ++i) {
      if ((*text & 0xc0) != 0x80) return false;
      code = code << 6 | (*text++ & 0x3f);
    }
    const uint32_t least = more == 3 ? 0x10000 : more == 2 ? 0x800 : 0x80;
    if (code < least || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return false;
  }
  return true;
}

void check_size(size_t size) {
  if (size <= kStoredBytes) return;
  fail(OPWELD_INVALID, "the attributes take ", size, " bytes; the limit is ", kStoredBytes);
}

}  // namespace opweld::core

using namespace opweld::core;

opweld_status opweld_decode(const opweld_function* function, const void* bytes, size_t size,
                            opweld_attrs** out) {
  return make_attrs(function, out, [&](const opweld_op& op, opweld_attrs& result) {
    check_size(size);
    Decoder(static_cast<const uint8_t*>(bytes), size, result).run(op);
  });
}
