// What the text of a spec's expression shows about the names that it depends on.
#ifndef OPWELD_HOSTS_ONNX_FORMULA_H_
#define OPWELD_HOSTS_ONNX_FORMULA_H_

#include <algorithm>
#include <cctype>
#include <set>
#include <string>
#include <vector>

namespace opweld::onnx {

inline bool is_word_character(unsigned char c) { return std::isalnum(c) || c == '_'; }

// Both answers err towards true.
class Formula {
 public:
  // `symbolic` are the sizes, tensors and attributes that are not all numbers.
  Formula(const std::string& text, const std::set<std::string>& symbolic) : symbolic_(symbolic) {
    for (size_t at = 0, end; at < text.size(); at = end) {
      end = at + 1;
      if (is_word_character(text[at])) {
        while (end < text.size() && is_word_character(text[end])) ++end;
      } else if (text[at] == '"' || text[at] == '\'') {
        while (end < text.size() && text[end] != text[at]) end += 1 + (text[end] == '\\');
        ++end;
      }
      if (!std::isspace(static_cast<unsigned char>(text[at])))
        tokens_.push_back(text.substr(at, end - at));
    }
    // A loop's variable is as symbolic as its list, which may name that of a later loop.
    for (size_t before = 0; before != symbolic_.size();) {
      before = symbolic_.size();
      for (size_t i = 0; i + 2 < tokens_.size(); ++i) {
        if (tokens_[i] == "for" && clause_varies(i + 3)) symbolic_.insert(tokens_[i + 1]);
      }
    }
  }

  bool value_varies() const {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (varies(i)) return true;
    }
    return false;
  }

  // Only a test or a subscript can turn a size into the length of a list.
  bool length_varies() const {
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if ((tokens_[i] == "if" || is_subscript(i)) && clause_varies(i + 1)) return true;
    }
    return false;
  }

 private:
  bool is(size_t i, std::initializer_list<const char*> texts) const {
    return i < tokens_.size() && std::count(texts.begin(), texts.end(), tokens_[i]);
  }

  bool is_subscript(size_t i) const {
    if (i == 0 || tokens_[i] != "[") return false;
    return is(i - 1, {"]", ")"}) ||
           (is_word_character(tokens_[i - 1][0]) && !is(i - 1, {"in", "else"}));
  }

  // A tensor's rank, its dtype and whether it is given are known even where its sizes are not.
  bool varies(size_t i) const {
    const bool is_known = is(i + 1, {"."}) && is(i + 2, {"rank", "dims", "ndim", "dtype"});
    return symbolic_.count(tokens_[i]) && !is_known && !is(i + 1, {"is"});
  }

  // From token `i` to the bracket that closes around it, or to an `else`.
  bool clause_varies(size_t i) const {
    for (int depth = 0; i < tokens_.size() && depth >= 0; ++i) {
      if (depth == 0 && is(i, {"else"})) break;
      if (varies(i)) return true;
      depth += is(i, {"[", "("}) - is(i, {"]", ")"});
    }
    return false;
  }

  std::set<std::string> symbolic_;
  std::vector<std::string> tokens_;
};

}  // namespace opweld::onnx

#endif  // OPWELD_HOSTS_ONNX_FORMULA_H_
