// The loops that benchmarks/evolution.py times: opweld_decode, and protobuf's generated parser.
#include "opweld/stored.h"
#include "timed.pb.h"

namespace {

template <class Message>
bool parse(const char* bytes, int size, int count, bool reuse) {
  bool ok = true;
  Message kept;
  for (int i = 0; i < count; ++i) {
    ok &= reuse ? kept.ParseFromArray(bytes, size) : Message().ParseFromArray(bytes, size);
  }
  return ok;
}

}  // namespace

extern "C" bool ours(const opweld_function* op, const char* bytes, int size, int count) {
  bool ok = true;
  for (int i = 0; i < count; ++i) {
    opweld_attrs* attrs;
    ok &= opweld_decode(op, bytes, size, &attrs) == OPWELD_OK;
    opweld_attrs_free(attrs);
  }
  return ok;
}

#define PEER(Op)                                                          \
  extern "C" bool Op(const char* bytes, int size, int count, int reuse) { \
    return parse<timed::Op##V1>(bytes, size, count, reuse);               \
  }

PEER(Softmax)
PEER(Rescale)
PEER(Conv)
PEER(Table)
