#include "json.h"

#include <charconv>
#include <cmath>
#include <stdexcept>

namespace opweld::onnx {
namespace {

constexpr int kMaxDepth = 32;

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Json whole() {
    take("\xef\xbb\xbf");
    Json result = value(0);
    skip_space();
    if (at_ != text_.size()) expected("the end");
    return result;
  }

 private:
  [[noreturn]] void expected(const std::string& what) const {
    throw std::invalid_argument("expected " + what + " at offset " + std::to_string(at_));
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(std::string_view word) {
    if (text_.substr(at_, word.size()) != word) return false;
    return at_ += word.size(), true;
  }

  bool token(std::string_view word) { return skip_space(), take(word); }

  Json value(int depth) {
    if (depth > kMaxDepth) expected("less nesting");
    if (token("null")) return {};
    if (take("true")) return {Json::kBool, 1};
    if (take("false")) return {Json::kBool, 0};
    if (take("NaN")) return {Json::kFloat, 0, NAN};
    if (take("Infinity")) return {Json::kFloat, 0, INFINITY};
    if (take("-Infinity")) return {Json::kFloat, 0, -INFINITY};
    if (take("\"")) return {Json::kString, 0, 0, rest_of_string()};
    if (take("[")) return rest_of_items(Json::kArray, "]", depth);
    if (take("{")) return rest_of_items(Json::kObject, "}", depth);
    return number();
  }

  Json rest_of_items(Json::Kind kind, const std::string& end, int depth) {
    Json result{kind};
    if (token(end)) return result;
    do {
      std::string key;
      if (kind == Json::kObject) {
        if (!token("\"")) expected("a name in quotes");
        key = rest_of_string();
        if (!token(":")) expected("':'");
      }
      result.items.emplace_back(value(depth + 1)).key = std::move(key);
    } while (token(","));
    if (!token(end)) expected("',' or '" + end + "'");
    return result;
  }

  Json number() {
    const std::string_view word =
        text_.substr(at_, text_.find_first_not_of("+-.0123456789eE", at_) - at_);
    const auto reads_as = [&](auto& number) {
      const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
      return error == std::errc() && end == word.data() + word.size();
    };
    Json result;
    if (reads_as(result.integer)) {
      result.kind = Json::kInt;
    } else if (reads_as(result.real)) {
      result.kind = Json::kFloat;
    } else {
      expected(word.empty() ? "a value" : "a number that fits 64 bits");
    }
    return at_ += word.size(), result;
  }

  std::string rest_of_string() {
    static constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string result;
    while (!take("\"")) {
      if (at_ == text_.size()) expected("a closing quote");
      if (take("\\u")) {
        append_utf8(result, code_point());
      } else if (take("\\")) {
        const size_t i = at_ < text_.size() ? kLetters.find(text_[at_]) : kLetters.npos;
        if (i == kLetters.npos) expected("an escape");
        result += kMeanings[i], ++at_;
      } else {
        result += text_[at_++];
      }
    }
    return result;
  }

  uint32_t code_unit() {
    const std::string_view digits = text_.substr(at_, 4);
    uint32_t unit = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) expected("four hex digits");
    return at_ += 4, unit;
  }

  uint32_t code_point() {
    const uint32_t high = code_unit();
    if (high >> 11 != 0xd800 >> 11) return high;
    const uint32_t low = high < 0xdc00 && take("\\u") ? code_unit() : 0;
    if (low >> 10 != 0xdc00 >> 10) expected("both halves of a surrogate pair");
    return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
  }

  static void append_utf8(std::string& out, uint32_t point) {
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    out += char(more ? 0xff80 >> more | point >> 6 * more : point);
    while (more-- > 0) out += char(0x80 | (point >> 6 * more & 0x3f));
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

const Json& Json::operator[](std::string_view wanted) const {
  static const Json none;
  for (const Json& item : items) {
    if (item.key == wanted) return item;
  }
  return none;
}

Json parse_json(std::string_view text) { return Parser(text).whole(); }

}  // namespace opweld::onnx
