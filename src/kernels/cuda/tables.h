// What each CUDA kernel is told. One launch serves many tensors: it takes a table with a row for each, and every block
// of threads looks up its own row.
//
// The table is the kernel's argument, passed by value. So nothing is uploaded or kept alive, and a CUDA graph holds it.
// NVRTC compiles this too, so it includes no standard header.
#pragma once

#include "kernels/formats.h"

namespace isoshard::kernels::cuda {

using Count = long long;

inline constexpr int kThreads = 256;

// CUDA takes 32,764 bytes of arguments. A launch copies all that the kernel declares, so each has a small variant.
inline constexpr int kSmallTable = 4096;
inline constexpr int kLargeTable = 32760;

// A block's share of a row. Larger ones spread the search for the row, and smaller ones fill the GPU sooner.
inline constexpr int kBlockElements = 8192;

constexpr Count blocks_for(Count elements, Count each = kBlockElements) { return (elements + each - 1) / each; }

template <typename Kernel, int kBytes>
struct Table {
  static constexpr int kCapacity = (kBytes - 16 - sizeof(typename Kernel::Head)) / sizeof(typename Kernel::Row);

  typename Kernel::Head head;
  int row_count;
  // A row has the blocks from the last row's `end_block` to its own. One with none continues the row before it.
  typename Kernel::Row rows[kCapacity];
};

struct OnePhase {
  static constexpr int kPhases = 1;
};

// Casts, packs and unpacks: `pieces` runs of `count` elements, or of bytes, at even steps on each side.
struct Copy : OnePhase {
  static constexpr int kBlockBytes = 4 * kBlockElements;
  struct Head {};
  struct Row {
    const char* from;
    char* to;
    Count count;
    Count from_stride = 0;
    Count to_stride = 0;
    bool casts = false;
    Format from_format = Format::Float32;
    Format to_format = Format::Float32;
    unsigned end_block = 0;
  };
};

// Clears a flag if casting `from` would not give `to`. Any NaN stands for any other.
struct CompareCast : OnePhase {
  struct Head {
    unsigned char* is_equal;
  };
  struct Row {
    Input from;
    Input to;
    Count count;
    unsigned end_block = 0;
  };
};

// As the CPU's `Fold`. A row has one run of terms that lie at even steps, and the rows after it have any further runs.
struct Fold : OnePhase {
  struct Head {
    float divisor;
    Format rounding;
    int block_elements;
    float term_divisor = 1;  // Of each term, where `divisor` is of their sum.
  };
  struct Row {
    void* total;
    const void* previous;
    Count count;
    const char* terms;
    Count stride;
    int term_count;
    bool is_continued;
    Format total_format;
    Format previous_format;
    Format term_format;
    unsigned end_block = 0;
  };
};

struct ValuesRow {
  Output values;
  Count count;
  unsigned end_block = 0;
};

// Multiplies in place, unless the factor is 1.
struct Scale : OnePhase {
  struct Head {
    const double* factor;
  };
  using Row = ValuesRow;
};

enum class Power : unsigned char { One, Two, Infinite };

// Adds each |x|^p to an exact sum's integers. For an infinite p it raises one integer to the bits of |x| as a double.
struct PowerSum {
  static constexpr int kPhases = 3;
  // Few enough that a block's 32-bit counters of 16-bit digits cannot overflow.
  static constexpr int kBlockElements = 1 << 15;
  struct Head {
    Count* integers;
    Power power;
  };
  using Row = ValuesRow;
};

struct NormResult {
  double norm;
  double scale;  // That clips by it.
  float narrow_norm;
};

// Rounds what `PowerSum` has left, and takes its root. It has one row, of one block.
struct Norm {
  static constexpr int kPhases = 2;
  struct Head {
    Count from_cpu[kSumIntegers];
    double max_norm;
    Power power;
  };
  struct Row {
    const Count* integers;
    NormResult* result;
    unsigned end_block = 0;
  };
};

struct StepFactors {
  float decay;
  float root_correction;
  float step_size;
};

// Adds one to step counts that lie on the device, and works out what follows from them. A row is one block.
struct CountStep : OnePhase {
  struct Head {
    double learning_rate;
    const void* learning_rate_on_device;  // If it is not null, it takes the other's place.
    bool rate_is_double;
    double beta1;
    double beta2;
    double weight_decay;
  };
  struct Row {
    float* step;
    StepFactors* factors;
    unsigned end_block = 0;
  };
};

struct Adam : OnePhase {
  struct Head {
    AdamFactors factors;  // But for the two that each row has, and the scale.
    double gradient_scale;
    const double* further_scale;      // Or null.
    const StepFactors* step_factors;  // Null, or `CountStep`'s, which replace the CPU's.
  };
  struct Row {
    void* parameter;
    const void* gradient;
    void* mean;
    void* mean_square;
    void* largest_mean_square;  // Null unless AMSGrad is on.
    Count count;
    float root_correction;
    float step_size;
    int step_number;  // Its place in `step_factors`.
    Format parameter_format;
    Format gradient_format;
    Format state_format;
    unsigned end_block = 0;
  };
};

// Adds the `element_hash` of each value, widened and divided, to a total. Each `run` of them are neighbours in the
// whole tensor.
struct HashElements {
  static constexpr int kPhases = 3;
  struct Head {};
  struct Row {
    Input values;
    Count count;
    Count* total;
    unsigned first_index;
    unsigned run;
    unsigned run_stride;
    float divisor;
    unsigned end_block = 0;
  };
};

#define ISOSHARD_FOR_EACH_KERNEL(apply)                                                                            \
  apply(Copy) apply(CompareCast) apply(Fold) apply(Scale) apply(PowerSum) apply(Norm) apply(CountStep) apply(Adam) \
      apply(HashElements)

// The names that the compiled program exports.
template <typename Kernel>
struct Names;

#define ISOSHARD_NAME_KERNEL(Kernel)                                  \
  template <>                                                         \
  struct Names<Kernel> {                                              \
    static constexpr const char* kSmall = "isoshard" #Kernel "Small"; \
    static constexpr const char* kLarge = "isoshard" #Kernel "Large"; \
  };
ISOSHARD_FOR_EACH_KERNEL(ISOSHARD_NAME_KERNEL)

}  // namespace isoshard::kernels::cuda
