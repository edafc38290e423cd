// The cast and the fold, beside ATen and a plain copy, on one thread and on buffers far larger than cache.
// Bytes read and bytes written both count.
#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <benchmark/benchmark.h>

#include <cstring>

#include "device/fold.h"

namespace isoshard {
namespace {

constexpr std::int64_t kElements = 1 << 25;

using Tensors = std::vector<at::Tensor>;

// The last dtype is that of the result.
void add(const char* name, const std::vector<at::ScalarType>& dtypes, void (*body)(const Tensors&)) {
  const auto run = [=](benchmark::State& state) {
    Tensors tensors;
    std::int64_t bytes = 0;
    for (const at::ScalarType dtype : dtypes) bytes += tensors.emplace_back(at::ones({kElements}, dtype)).nbytes();
    while (state.KeepRunning()) body(tensors);
    state.SetBytesProcessed(state.iterations() * bytes);
  };
  benchmark::RegisterBenchmark(name, run)->Unit(benchmark::kMillisecond);
}

void copy(const Tensors& t) { std::memcpy(t[1].mutable_data_ptr(), t[0].const_data_ptr(), t[0].nbytes()); }
void cast(const Tensors& t) { cast_into(t[0], t[1]); }
void cast_in_aten(const Tensors& t) { t[1].copy_(t[0]); }
void fold(const Tensors& t) { fold_all({{.terms = {t[0], t[1]}, .previous = {}, .total = t[2]}}, {.divisor = 2}); }
void fold_in_aten(const Tensors& t) { t[2].copy_(t[0]).add_(t[1]).div_(2); }

}  // namespace
}  // namespace isoshard

int main(int count, char** arguments) {
  using namespace isoshard;
  at::set_num_threads(1);
  add("plain copy", {at::kFloat, at::kFloat}, copy);
  add("cast to bf16", {at::kFloat, at::kBFloat16}, cast);
  add("cast to bf16, ATen", {at::kFloat, at::kBFloat16}, cast_in_aten);
  add("fold of two fp32", {at::kFloat, at::kFloat, at::kFloat}, fold);
  add("fold of two fp32, ATen", {at::kFloat, at::kFloat, at::kFloat}, fold_in_aten);
  add("fold of two bf16", {at::kBFloat16, at::kBFloat16, at::kFloat}, fold);
  add("fold of two bf16, ATen", {at::kBFloat16, at::kBFloat16, at::kFloat}, fold_in_aten);
  benchmark::Initialize(&count, arguments);
  benchmark::RunSpecifiedBenchmarks();
}
