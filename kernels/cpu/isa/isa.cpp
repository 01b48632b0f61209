// Compiled once for each instruction set, with that set's flags and its name in ISA.
#include "attention.h"
#include "delta.h"
#include "inputs.h"
#include "latent.h"
#include "multiply.h"
#include "pack.h"
#include "portable.h"
#include "rank.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace twinpool::isa {

extern const Kernels ISA;
constinit const Kernels ISA = {
    NAME_OF(ISA), has_planes,      quantize_weights, repack,   dequantize,   norm,
    layer_norm,   gelu,            glu,              sigmoid_gate, softcap,  router_logits,
    quantize_inputs, multiply,     store_kv,         attend,   store_latent, attend_latent,
    delta_rule,   rank,            copy_kv,
};

}  // namespace twinpool::isa
