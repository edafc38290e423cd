// Starts the kernels of src/kernels/cuda/ on an accelerator.
//
// Threading: any thread may launch. The work goes to that thread's current stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>

#include "device/formats.h"
#include "kernels/cuda/tables.h"

namespace isoshard {

namespace cuda = kernels::cuda;

// `kernel` is one of `cuda::Names`. The table has been copied when the call returns.
using LaunchKernel = void(const char* kernel, unsigned blocks, const void* table);
using Launcher = std::function<LaunchKernel>;

// Null where ATen must do the work: on the CPU, on devices other than CUDA's, and if the kernels fail their check.
const Launcher* kernels_on(c10::Device device);

// While it lives, `kernels_on` gives this thread the launcher, or null, for every accelerator.
class KernelChoice {
 public:
  explicit KernelChoice(const Launcher* launcher);
  KernelChoice(const KernelChoice&) = delete;
  KernelChoice& operator=(const KernelChoice&) = delete;
  ~KernelChoice();

 private:
  std::optional<const Launcher*> outer_;
};

void count_launch();

inline bool is_plain_on(c10::Device device, const at::Tensor& tensor) {
  return tensor.device() == device && tensor.is_contiguous() && !is_subclass(tensor) && !tensor.is_conj() &&
         !tensor.is_neg();
}

inline bool suits_kernels_on(c10::Device device, const at::Tensor& tensor) {
  return is_plain_on(device, tensor) && has_format(tensor.scalar_type());
}

// Collects a kernel's rows. They take one launch, unless they overflow its table. The tensors that they point to must
// live until `launch` has been called.
template <typename Kernel>
class Launches {
 public:
  using Row = typename Kernel::Row;
  using Table = cuda::Table<Kernel, cuda::kLargeTable>;

  Launches(c10::Device device, const typename Kernel::Head& head)
      : device_(device), launcher_(kernels_on(device)), head_(head) {}

  // Whether there are kernels at all. Rows may be added only then.
  explicit operator bool() const { return launcher_ != nullptr; }
  c10::Device device() const { return device_; }

  // Rows after the first continue it.
  void add(c10::ArrayRef<Row> rows, cuda::Count blocks) {
    if (blocks == 0) return;
    if (!table_) table_.reset(new Table{head_, 0, {}});
    if (table_->row_count + rows.size() > Table::kCapacity) launch();
    blocks_ += blocks;
    for (Row row : rows) {
      row.end_block = blocks_;
      table_->rows[table_->row_count++] = row;
    }
  }

  void launch() {
    if (blocks_ == 0) return;
    const bool is_small = table_->row_count <= cuda::Table<Kernel, cuda::kSmallTable>::kCapacity;
    (*launcher_)(is_small ? cuda::Names<Kernel>::kSmall : cuda::Names<Kernel>::kLarge, blocks_, table_.get());
    count_launch();
    table_->row_count = 0;
    blocks_ = 0;
  }

 private:
  static_assert(sizeof(Table) <= cuda::kLargeTable);

  c10::Device device_;
  const Launcher* launcher_;
  typename Kernel::Head head_;
  std::unique_ptr<Table> table_;
  unsigned blocks_ = 0;
};

}  // namespace isoshard
