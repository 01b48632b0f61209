// Compiled once for each instruction set, with that set's flags and its name in ISA.
#include "attention.h"
#include "multiply.h"
#include "quantize.h"
#include "rank.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace twinpool::isa {

extern const Kernels ISA;
constinit const Kernels ISA = {
    NAME_OF(ISA), pack, quantize, norm, swiglu, multiply, store_kv, attend<>, rank,
};

}  // namespace twinpool::isa
