// Every kernel, as a function of one thread's place. All threads of a block end a phase before any starts the next.
// Whoever includes this has defined `read`, `write`, the atomics and the roots, as program.cu does.
#pragma once

#include "kernels/cuda/adam.h"
#include "kernels/cuda/copy.h"
#include "kernels/cuda/element_hash.h"
#include "kernels/cuda/fold.h"
#include "kernels/cuda/norm.h"

namespace isoshard::kernels::cuda {

template <typename Kernel, int kBytes>
inline void run_thread(const Table<Kernel, kBytes>& table, unsigned block, int thread, int phase, Scratch& scratch) {
  int first = 0;
  for (int last = table.row_count - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (table.rows[middle].end_block > block) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  const unsigned earlier = first == 0 ? 0 : table.rows[first - 1].end_block;
  run(table.head, &table.rows[first], Place{block - earlier, thread, phase, &scratch});
}

}  // namespace isoshard::kernels::cuda
