// The tests only store attributes. With a source, the package gets its generated C++.
#include "ledger.ops.h"
