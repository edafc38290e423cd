// One set of kernels. The build compiles this file once for each instruction set, and gives it the set's
// name in ISOSHARD_VARIANT and its vector width in ISOSHARD_LANES.
#include "kernels/cpu/adam_loop.h"
#include "kernels/cpu/fold_loops.h"
#include "kernels/cpu/hash_loops.h"
#include "kernels/cpu/sum_loop.h"

#define ISOSHARD_QUOTE(name) #name
#define ISOSHARD_NAME_OF(name) ISOSHARD_QUOTE(name)

namespace isoshard::kernels {

extern const Kernels ISOSHARD_VARIANT;
const Kernels ISOSHARD_VARIANT{
    ISOSHARD_NAME_OF(ISOSHARD_VARIANT), cast, fold, scale, sum_block, adam, fingerprint, hash_elements};

}  // namespace isoshard::kernels
