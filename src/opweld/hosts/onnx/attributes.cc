// A node's plain attributes. Shape inference and a kernel each have their own way to them.
#include <cfloat>
#include <charconv>

#include "op.h"

namespace opweld::onnx {
namespace {

Json from(int64_t value) { return {Json::kInt, value}; }

Json from(std::string value) { return {Json::kString, 0, 0, std::move(value)}; }

// ONNX has only float32. Every decimal of up to six digits survives that, so one that rounds to
// this value is what its author wrote.
Json from(float value) {
  char text[32];
  const char* end =
      std::to_chars(text, std::end(text), value, std::chars_format::scientific, FLT_DIG - 1).ptr;
  double written = 0;
  std::from_chars(text, end, written);
  return {Json::kFloat, 0, float(written) == value ? written : value};
}

template <class Item>
Json from(const std::vector<Item>& values) {
  Json list{Json::kArray};
  for (const Item& value : values) list.items.push_back(from(value));
  return list;
}

[[noreturn]] void refuse_type(const Op& op, const char* name) {
  op.refuse(name, " must be a number, a string or a list of those; ",
            "opweld_attrs takes any value, as JSON");
}

// get(items, &count) fills in the count alone if there is nowhere to put the items.
template <class Item, class Get>
std::optional<std::vector<Item>> fetch(const Api& api, const OrtKernelInfo* info, const char* name,
                                       Get get) {
  size_t count = 0;
  if (!succeeds(api, get(info, name, nullptr, &count))) return std::nullopt;
  std::vector<Item> items(count);
  if (count > 0) check(api, get(info, name, items.data(), &count));
  return items;
}

std::optional<std::vector<std::string>> fetch_strings(const Api& api, const OrtKernelInfo* info,
                                                      const char* name, OrtAllocator* allocator) {
  char** texts = nullptr;
  size_t count = 0;
  if (!succeeds(api, api.KernelInfoGetAttributeArray_string(info, name, allocator, &texts, &count)))
    return std::nullopt;
  std::vector<std::string> strings(texts, texts + count);
  for (size_t i = 0; i < count; ++i) check(api, api.AllocatorFree(allocator, texts[i]));
  if (texts) check(api, api.AllocatorFree(allocator, texts));
  return strings;
}

template <class Item>
std::vector<Item> read(const Api& api, const OrtOpAttr* attribute, int type) {
  size_t bytes = 0;
  succeeds(api, api.ReadOpAttr(attribute, type, nullptr, 0, &bytes));
  std::vector<Item> items(bytes / sizeof(Item));
  if (bytes > 0) check(api, api.ReadOpAttr(attribute, type, items.data(), bytes, &bytes));
  return items;
}

}  // namespace

FindAttribute attributes_of(const Op& op, const OrtKernelInfo* info) {
  return [&op, info](const char* name) -> std::optional<Json> {
    const Api& api = op.api;
    if (int64_t value; succeeds(api, api.KernelInfoGetAttribute_int64(info, name, &value)))
      return from(value);
    if (float value; succeeds(api, api.KernelInfoGetAttribute_float(info, name, &value)))
      return from(value);
    if (const auto text = fetch<char>(api, info, name, api.KernelInfoGetAttribute_string))
      return from(std::string(text->data(), text->size() - 1));

    OrtAllocator* allocator = nullptr;
    check(api, api.GetAllocatorWithDefaultOptions(&allocator));
    if (OrtValue* tensor;
        succeeds(api, api.KernelInfoGetAttribute_tensor(info, name, allocator, &tensor))) {
      api.ReleaseValue(tensor);
      refuse_type(op, name);
    }
    // A list of another type can read as an empty one.
    const auto ints = fetch<int64_t>(api, info, name, api.KernelInfoGetAttributeArray_int64);
    const auto floats = fetch<float>(api, info, name, api.KernelInfoGetAttributeArray_float);
    const auto strings = fetch_strings(api, info, name, allocator);
    if (ints && !ints->empty()) return from(*ints);
    if (floats && !floats->empty()) return from(*floats);
    if (strings) return from(*strings);
    return ints || floats ? std::optional(Json{Json::kArray}) : std::nullopt;
  };
}

FindAttribute attributes_of(const Op& op, const OrtShapeInferContext* context) {
  return [&op, context](const char* name) -> std::optional<Json> {
    const Api& api = op.api;
    const OrtOpAttr* attribute = nullptr;
    if (!succeeds(api, api.ShapeInferContext_GetAttribute(context, name, &attribute)) || !attribute)
      return std::nullopt;
    int type = 0;
    check(api, api.OpAttr_GetType(attribute, &type));
    switch (type) {
      case kAttrInt: return from(read<int64_t>(api, attribute, type).at(0));
      case kAttrInts: return from(read<int64_t>(api, attribute, type));
      case kAttrFloat: return from(read<float>(api, attribute, type).at(0));
      case kAttrFloats: return from(read<float>(api, attribute, type));
      case kAttrString:
      case kAttrStrings: break;
      default: refuse_type(op, name);
    }
    const std::vector<char> bytes = read<char>(api, attribute, type);
    if (type == kAttrString) return from(std::string(bytes.begin(), bytes.end()));
    std::vector<std::string> strings;  // each ends with a NUL
    for (size_t at = 0; at < bytes.size(); at += strings.back().size() + 1)
      strings.emplace_back(&bytes[at]);
    return from(strings);
  };
}

}  // namespace opweld::onnx
