// The public API with no Python in the process.
#include "isoshard/unit.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "isoshard/error.h"

namespace isoshard {
namespace {

class TableStore final : public ParameterStore {
 public:
  explicit TableStore(const at::Tensor& table)
      : stored_{{.names = {"table"}, .shape = table.sizes().vec(), .values = table, .requires_grad = true}} {}

  const std::vector<StoredParameter>& parameters() override { return stored_; }
  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& gathered) override { return gathered_ = gathered; }
  void show_gathered() override {}
  void show_stored() override {}
  std::vector<at::Tensor> gradients() override { return gradients_; }
  void set_gradients(const std::vector<at::Tensor>& gradients) override { gradients_ = gradients; }

  const at::Tensor& table() const { return gathered_.front(); }

 private:
  std::vector<StoredParameter> stored_;
  std::vector<at::Tensor> gathered_;
  std::vector<at::Tensor> gradients_{1};
};

class OneTable : public testing::Test {
 protected:
  // Looks the first row up a thousand times, and returns that row's gradient.
  float gradient_of_a_frequent_row() {
    unit_.before_forward();
    const at::Tensor rows = at::embedding(store_->table(), at::zeros({1000}, at::kLong));
    unit_.after_forward({rows}).front().sum().backward();
    return store_->gradients().front()[0][0].item<float>();
  }

  std::shared_ptr<TableStore> store_ = std::make_shared<TableStore>(at::ones({3, 2}));
  Unit unit_{"embedding", {{Engine(), store_, Strategy::Shard, {.param_dtype = at::kBFloat16}}}};
};

TEST_F(OneTable, LookupsAreSummedInFp32AndAddToTheGradientThatIsThere) {
  EXPECT_EQ(gradient_of_a_frequent_row(), 1000);
  EXPECT_EQ(gradient_of_a_frequent_row(), 2000);
  EXPECT_EQ(unit_.stats().gathered_bytes, 0);
}

TEST_F(OneTable, ABf16SumStopsGrowingAt256) {
  unit_.set_behaviour({.widen_lookups = false});
  EXPECT_EQ(gradient_of_a_frequent_row(), 256);
}

TEST_F(OneTable, EndingAForwardThatNeverBeganThrows) { EXPECT_THROW(unit_.after_forward({}), Error); }

}  // namespace
}  // namespace isoshard
