// Repeats the in-place operators that run on a cast copy on a twin in the stored dtype. The copy's own values cannot
// say what was written: in bf16, `mul_(0.999)` changes no element.
//
// Operators are heard through the profiler's callback, which slows every one in the process while any mirror exists.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>

namespace isoshard {

class WriteMirror {
 public:
  // `make_twin` gives a tensor that lies in memory as `copy` does. `count_writes` reads the copy's version counters.
  WriteMirror(const at::Tensor& copy, std::function<at::Tensor()> make_twin,
              std::function<std::int64_t()> count_writes);
  WriteMirror(const WriteMirror&) = delete;
  WriteMirror& operator=(const WriteMirror&) = delete;
  ~WriteMirror();

  struct Result {
    at::Tensor twin;          // Undefined if no operator was repeated.
    std::int64_t writes = 0;  // How far those operators moved the counters.
    bool missed_any = false;
  };
  Result take() { return std::exchange(result_, {}); }

 private:
  struct Listener;

  const c10::StorageImpl* storage_;
  at::ScalarType dtype_;
  std::function<at::Tensor()> make_twin_;
  std::function<std::int64_t()> count_writes_;
  Result result_;
};

}  // namespace isoshard
