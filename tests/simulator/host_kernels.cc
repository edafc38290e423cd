#include "host_kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/cuda/tables.h"

// What src/kernels/cuda/program.cu gives the kernels on a GPU.
namespace isoshard::kernels::cuda {
namespace {

thread_local host_kernels::Watcher* access_watcher = nullptr;

template <typename T>
void note_access(const void* address, bool writes) {
  if (reinterpret_cast<std::uintptr_t>(address) % alignof(T) != 0) throw std::runtime_error("misaligned address");
  if (access_watcher != nullptr) access_watcher->note(address, sizeof(T), writes);
}

template <typename T>
T read(const void* address) {
  note_access<T>(address, /*writes=*/false);
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <typename T>
void write(void* address, T value) {
  note_access<T>(address, /*writes=*/true);
  std::memcpy(address, &value, sizeof(T));
}

void atomic_add(unsigned* shared, unsigned value) {
  if (__builtin_add_overflow(*shared, value, shared)) throw std::runtime_error("a shared counter overflowed");
}
void atomic_max(unsigned* shared, unsigned value) { *shared = std::max(*shared, value); }
void atomic_add(Count* global, Count value) { write(global, read<Count>(global) + value); }
void atomic_max(Count* global, Count value) { write(global, std::max(read<Count>(global), value)); }

float square_root(float x) { return std::sqrt(x); }
double square_root(double x) { return std::sqrt(x); }
double multiply_add(double a, double b, double c) { return std::fma(a, b, c); }

}  // namespace
}  // namespace isoshard::kernels::cuda

#include "kernels/cuda/all.h"

namespace host_kernels {
namespace {

namespace cuda = isoshard::kernels::cuda;

template <typename Kernel, int kBytes>
void run_grid(unsigned blocks, const void* argument) {
  // As a driver does, it copies just what the kernel declares.
  using Table = cuda::Table<Kernel, kBytes>;
  const auto table = std::make_unique<Table>();
  std::memcpy(static_cast<void*>(table.get()), argument, sizeof(Table));
  if (table->row_count > Table::kCapacity) throw std::runtime_error("the table has too many rows");
  // Blocks and threads go backwards, since no kernel may count on an order.
  for (unsigned block = blocks; block-- > 0;) {
    cuda::Scratch scratch;
    std::memset(&scratch, 0xa5, sizeof(scratch));
    for (int phase = 0; phase < Kernel::kPhases; ++phase) {
      for (int thread = cuda::kThreads; thread-- > 0;) cuda::run_thread(*table, block, thread, phase, scratch);
    }
  }
}

template <typename Kernel>
bool run_if_named(const std::string& name, unsigned blocks, const void* table) {
  const bool is_small = name == cuda::Names<Kernel>::kSmall;
  if (!is_small && name != cuda::Names<Kernel>::kLarge) return false;
  (is_small ? run_grid<Kernel, cuda::kSmallTable> : run_grid<Kernel, cuda::kLargeTable>)(blocks, table);
  return true;
}

}  // namespace

void launch(const char* kernel, unsigned blocks, const void* table, Watcher* watcher) {
  cuda::access_watcher = watcher;
#define ISOSHARD_TRY_KERNEL(Kernel) \
  if (run_if_named<cuda::Kernel>(kernel, blocks, table)) return;
  ISOSHARD_FOR_EACH_KERNEL(ISOSHARD_TRY_KERNEL)
  throw std::runtime_error(std::string("there is no kernel ") + kernel);
}

}  // namespace host_kernels
