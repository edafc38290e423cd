// Reduction trees and routes between hosts, on ranks that are simulated by threads.
#include <random>

#include "isoshard/error.h"
#include "isoshard/plan.h"
#include "local_ranks.h"

namespace isoshard {
namespace {

using FanIn = std::vector<std::int64_t>;

at::Tensor fold_from_left(at::ArrayRef<at::Tensor> terms, at::Tensor sum = {}) {
  for (const at::Tensor& term : terms) {
    if (term.defined()) sum = sum.defined() ? sum + term : term;
  }
  return sum;
}

// Rule 6, as a plain loop.
at::Tensor plain_tree_sum(std::vector<at::Tensor> terms, const FanIn& fan_in) {
  for (const std::size_t width : fan_in) {
    std::vector<at::Tensor> sums;
    for (std::size_t first = 0; first < terms.size(); first += width) {
      sums.push_back(fold_from_left(at::ArrayRef(terms).slice(first, std::min(width, terms.size() - first))));
    }
    terms = std::move(sums);
  }
  return fold_from_left(terms);
}

struct TreeRun {
  int ranks = 1;
  int ranks_per_host = 1;
  Strategy strategy = Strategy::Shard;
  int replicas = 1;
  FanIn fan_in;
  int micro_batches = 1;
  bool is_dealt = false;
  double divisor = 1;
  int skips_every = 0;  // Such micro-batches give the second layer's bias no gradient.

  bool skips(std::int64_t k) const { return skips_every > 0 && k % skips_every == 0; }

  std::string text() const {
    return c10::str(ranks, " ranks, ", ranks_per_host, " a host, ", replicas, " replicas, strategy ",
                    static_cast<int>(strategy), ", tree ", ReductionTree(fan_in).text(), ", ", micro_batches,
                    is_dealt ? " dealt" : "", " micro-batches, divisor ", divisor, ", skips every ", skips_every);
  }
};

constexpr int kTreeLayers = 2;

LayerGradients plain_gradients_of(const TreeRun& run) {
  std::vector<LayerGradients> terms;
  terms.reserve(run.micro_batches);
  for (int k = 0; k < run.micro_batches; ++k) terms.push_back(plain_gradients(kTreeLayers, k));
  LayerGradients sums(kTreeLayers);
  for (int layer = 0; layer < kTreeLayers; ++layer) {
    for (int index = 0; index < 2; ++index) {
      std::vector<at::Tensor> own;
      for (int k = 0; k < run.micro_batches; ++k) {
        const bool is_absent = run.skips(k) && layer == 1 && index == 1;
        own.push_back(is_absent ? at::Tensor() : terms[k][layer][index] / at::full({}, run.divisor, at::kFloat));
      }
      sums[layer].push_back(plain_tree_sum(own, run.fan_in));
    }
  }
  return sums;
}

void take_step(const TreeRun& run, const Engine& engine, const LayerStack& model) {
  model.zero_grad();
  for (const Unit& unit : model.units) unit.set_behaviour({.divide_factor = run.divisor});
  const auto dealt_by = run.is_dealt ? std::optional(ReductionTree(run.fan_in)) : std::nullopt;
  const Step step(engine, model.units, {.micro_batches = run.micro_batches, .dealt_by = dealt_by});
  // Not `Step::run`, since ranks that are threads share torch's generator.
  for (std::int64_t index = 0; index < step.deal().turns(); ++index) {
    const std::int64_t k = step.micro_batch(index);
    step.begin(k, step.is_filler(k));
    model.backward(k, 0, /*layer_without_bias_gradient=*/run.skips(k) ? 1 : 0);
    step.end();
  }
}

// Returns the bytes that crossed between hosts in each step.
std::int64_t expect_plain_bits(const TreeRun& run, int steps = 3) {
  const LayerGradients expected = plain_gradients_of(run);
  LocalCluster::Options options = unruly(run.ranks, run.micro_batches);
  options.ranks_per_host = run.ranks_per_host;
  const LocalCluster cluster(options);
  on_threads(run.ranks, [&](int rank) {
    const Engine engine = Engine::over(cluster.connect(rank));
    const LayerStack model(engine, kTreeLayers, run.strategy, run.replicas);
    Unit::set_reduction_tree(model.units, ReductionTree(run.fan_in));
    for (int step = 0; step < steps; ++step) {
      take_step(run, engine, model);
      EXPECT_TRUE(model.has(expected)) << run.text() << ": rank " << rank << ", step " << step;
    }
  });
  return cluster.bytes_between_hosts() / steps;
}

TreeRun draw_run(std::uint32_t seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  const int most = seed % 10 == 0 ? 8 : 4;
  TreeRun run{.ranks_per_host = up_to(most)};
  run.ranks = run.ranks_per_host * up_to(most) + (up_to(6) == 1 && most == 4 ? 2 : 0);
  run.strategy = up_to(4) == 1 ? Strategy::Replicate : Strategy::Shard;
  run.replicas = run.strategy == Strategy::Shard && up_to(3) > 1 ? std::gcd(run.ranks, up_to(run.ranks)) : 1;
  const int turns = up_to(4);
  // Half of the widths fit the hosts or the accumulation, and the others cut across them.
  for (int level = up_to(4); level > 1; --level) {
    const std::array<int, 3> fitting{run.ranks_per_host, turns, run.ranks_per_host * turns};
    run.fan_in.push_back(up_to(2) == 1 ? up_to(7) : fitting.at(up_to(3) - 1));
  }
  run.micro_batches = run.ranks * turns - (up_to(2) == 1 ? up_to(run.ranks) - 1 : 0);
  run.is_dealt = !run.fan_in.empty() && up_to(3) > 1;
  run.divisor = !run.fan_in.empty() && up_to(3) == 1 ? 3 : 1;
  run.skips_every = up_to(2) == 1 && run.micro_batches > 1 ? 1 + up_to(3) : 0;
  return run;
}

TEST(ReductionTree, AnyHostsMeshAndAccumulationGiveThePlainLoopsBits) {
  const char* const count = std::getenv("ISOSHARD_TEST_SEEDS");
  for (std::uint32_t seed = 0; seed < (count == nullptr ? 60 : std::stoul(count)) && !HasFailure(); ++seed) {
    expect_plain_bits(draw_run(seed));
  }
}

TEST(ReductionTree, BranchesThatAreDealtToRanksAndToHostsGiveThemToo) {
  for (const FanIn& fan_in : {FanIn{3, 4}, FanIn{4, 3}, FanIn{12}}) {
    expect_plain_bits({64, 4, Strategy::Shard, 16, fan_in, 190, true, 3, 5}, 1);
    expect_plain_bits({8, 4, Strategy::Shard, 1, fan_in, 47, true, 1, 2});
    expect_plain_bits({8, 4, Strategy::Replicate, 1, fan_in, 24, true, 1, 3});
  }
}

TEST(ReductionTree, HoldsOnOneThousandAndTwentyFourRanks) {
  expect_plain_bits({1024, 8, Strategy::Shard, 128, {8, 5}, 1024}, 1);
}

TEST(ReductionTree, TheOrdersDiffer) {
  const at::Tensor flat = plain_gradients_of({.micro_batches = 12})[0][0];
  EXPECT_FALSE(flat.equal(plain_gradients_of({.fan_in = {4}, .micro_batches = 12})[0][0]));
}

TEST(ReductionTree, WithOneThatFitsHsdpCrossesHostsOnceAStepWhateverTheAccumulation) {
  const auto bytes_with = [](const FanIn& fan_in, int micro_batches) {
    return expect_plain_bits({8, 4, Strategy::Shard, 2, fan_in, micro_batches, true}, 1);
  };
  const std::int64_t once = bytes_with({4}, 8);
  // Each host sends its sums for half of the gradient, and the totals of the other half.
  EXPECT_LT(once, 2 * 4 * kTreeLayers * kWidth * (kWidth + 1) * 105 / 100);
  EXPECT_EQ(bytes_with({4, 5}, 40), once);
  EXPECT_EQ(bytes_with({5, 4}, 40), once);
  EXPECT_EQ(bytes_with({20}, 40), once);
}

TEST(ReductionTree, APlanHasTheBytesThatCross) {
  const std::vector<PlannedParameter> layer{{{kWidth, kWidth}, at::kFloat, at::kFloat},
                                            {{kWidth}, at::kFloat, at::kFloat}};
  for (const TreeRun& run :
       {TreeRun{6, 3, Strategy::Shard, 1, {}, 6}, TreeRun{6, 2, Strategy::Shard, 1, {5}, 18},
        TreeRun{6, 2, Strategy::Replicate, 1, {2, 2}, 12, true}, TreeRun{8, 4, Strategy::Shard, 2, {}, 16},
        TreeRun{8, 2, Strategy::Shard, 2, {3}, 24, true}, TreeRun{8, 4, Strategy::Shard, 4, {}, 8},
        TreeRun{4, 1, Strategy::Shard, 2, {2}, 4}}) {
    const std::vector<Plan> plans = plan({layer, layer, {}}, {run.ranks, run.ranks_per_host, run.ranks / run.replicas,
                                                              ReductionTree(run.fan_in), run.micro_batches});
    const Plan& planned = run.strategy == Strategy::Replicate ? plans.front() : plans.back();
    const auto crossed = static_cast<double>(expect_plain_bits(run, 1));
    const int hosts = run.ranks / run.ranks_per_host;
    EXPECT_NEAR(static_cast<double>(planned.between_hosts) * hosts / crossed, 1, 0.05) << run.text();
  }
}

TEST(Hsdp, NoRanksBuffersOrHopsGrowWithTheReplicas) {
  const auto traffic_with = [](int replicas) {
    const LocalCluster cluster({.ranks = 2 * replicas, .ranks_per_host = 2});
    Traffic last;
    on_threads(2 * replicas, [&](int rank) {
      const Engine engine = Engine::over(cluster.connect(rank));
      LayerStack(engine, 1, Strategy::Shard, replicas).backward(rank);
      if (rank == 2 * replicas - 1) last = engine.traffic();
    });
    return last;
  };
  const Traffic few = traffic_with(5);
  const Traffic many = traffic_with(25);
  EXPECT_EQ(many.transfers, few.transfers);
  // A buffer is held until the slowest peer has read it, so the peak varies. Growth would make it five times as much.
  EXPECT_LT(many.peak_buffer_bytes, few.peak_buffer_bytes * 2);
}

TEST(Replicate, NoRanksBuffersGrowWhenThereAreMoreRanksThanRows) {
  const auto peak_with = [](int ranks) {
    const LocalCluster cluster({.ranks = ranks, .ranks_per_host = 4});
    std::int64_t peak = 0;
    on_threads(ranks, [&](int rank) {
      const Engine engine = Engine::over(cluster.connect(rank));
      const auto store = std::make_shared<LayerStore>(std::vector{arbitrary({2, 40000}, 0)}, 0, 1);
      const Unit unit("experts", {{engine, store, Strategy::Replicate}});
      Unit::link({{"experts", unit}});
      Step::submit(rank, unit, {at::ones({2, 40000})});
      unit.start_reduce();
      unit.finish_reduce();
      EXPECT_TRUE(store->has_own_rows_of({at::ones({2, 40000})}));
      if (rank == 0) peak = engine.traffic().peak_buffer_bytes;
    });
    return peak;
  };
  EXPECT_LT(peak_with(48), peak_with(8) * 2);
}

TEST(Hsdp, ReplicasThatAddUpTheirOwnGiveOneOrderOnEitherRoute) {
  for (const int replicas : {3, 6}) {
    const int ranks = 2 * replicas;
    // Each replica's own sum of the first wave, and then its terms of the second.
    LayerGradients expected{{{}, {}}};
    for (int first = 0; first < ranks; first += 2) {
      for (const LayerGradients& term : {plain_sum(1, {first, first + 1}), plain_gradients(1, ranks + first),
                                         plain_gradients(1, ranks + first + 1)}) {
        for (int index = 0; index < 2; ++index)
          expected[0][index] = fold_from_left({term[0][index]}, expected[0][index]);
      }
    }
    const LocalCluster cluster(unruly(ranks));
    on_threads(ranks, [&](int rank) {
      const Engine engine = Engine::over(cluster.connect(rank));
      const LayerStack model(engine, 1, Strategy::Shard, replicas);
      for (int step = 0; step < 4; ++step) {
        if (step == 3) Unit::set_reduction_tree(model.units, ReductionTree({3}));
        model.zero_grad();
        model.units[0].set_behaviour({.sync_replicas = false, .divide_factor = 1});
        model.backward(rank);
        model.units[0].set_behaviour({.divide_factor = 1});
        const std::int64_t before = engine.traffic().transfers;
        model.backward(ranks + rank);
        EXPECT_TRUE(model.has(expected)) << replicas << " replicas, step " << step;
        EXPECT_LE(engine.traffic().transfers - before, 2 + 4);
      }
    });
  }
}

TEST(TwoLevels, ARankThatLeavesASteadyForwardIsNamedAndTheJobGoesOn) {
  constexpr int kRanks = 6;
  const LayerGradients expected = plain_sum(4, first_micro_batches(kRanks));
  LocalCluster::Options options = unruly(kRanks);
  options.ranks_per_host = 3;
  const LocalCluster cluster(options);
  on_threads(kRanks, [&](int rank) {
    const LayerStack model(Engine::over(cluster.connect(rank)), 4);
    for (int step = 0; step < 5; ++step) model.backward(rank);
    const std::string failure = failure_of([&] { model.backward(rank, /*skipped_layer=*/rank == 4 ? 2 : 0); });
    EXPECT_NE(failure.find("rank 4 is gathering unit 'layer 3'"), std::string::npos) << failure;
    model.zero_grad();
    model.backward(rank);
    EXPECT_TRUE(model.has(expected));
  });
}

TEST(Deal, GivesEachMicroBatchOnceInNoMoreTurns) {
  for (std::uint32_t seed = 0; seed < 2000; ++seed) {
    const TreeRun run = draw_run(seed);
    std::vector<int> times(run.micro_batches);
    const Deal deal(ReductionTree(run.fan_in), run.micro_batches, run.ranks, std::gcd(run.ranks, run.ranks_per_host));
    ASSERT_EQ(deal.turns(), (run.micro_batches + run.ranks - 1) / run.ranks) << run.text();
    for (int rank = 0; rank < run.ranks; ++rank) {
      ASSERT_TRUE(deal.turn_of(deal.micro_batch(rank, deal.turns() - 1)).ends_branch);
      for (std::int64_t index = 0; index < deal.turns(); ++index) {
        const std::int64_t k = deal.micro_batch(rank, index);
        ASSERT_EQ(std::pair(deal.rank_of(k), deal.index_of(k)), std::pair(rank, index)) << run.text();
        if (k < run.micro_batches) ++times[k];
      }
    }
    ASSERT_EQ(times, std::vector<int>(run.micro_batches, 1)) << run.text();
  }
}

TEST(ReductionTree, OrdersTermsThatAreAccumulatedByIndex) {
  const TreeRun run{.ranks = 3, .fan_in = {2, 2}, .micro_batches = 11};
  const LayerGradients expected = plain_gradients_of(run);
  const LocalCluster cluster(unruly(run.ranks));
  on_threads(run.ranks, [&](int rank) {
    const LayerStack model(Engine::over(cluster.connect(rank)), kTreeLayers);
    Unit::set_reduction_tree(model.units, ReductionTree(run.fan_in));
    for (int step = 0; step < 2; ++step) {
      model.zero_grad();
      for (int k = rank; k < run.micro_batches; k += run.ranks) {
        for (int layer = 0; layer < kTreeLayers; ++layer) {
          Step::submit(k, model.units[layer], plain_gradients(kTreeLayers, k)[layer]);
        }
      }
      model.units[0].start_reduce();
      model.units[0].finish_reduce();
      EXPECT_TRUE(model.has(expected));
    }
  });
}

TEST(ReductionTree, ABadShapeIsRefused) {
  for (const FanIn& fan_in : {FanIn{0}, FanIn{4, -2}, FanIn{1 << 30, 1 << 30}, FanIn(17, 2)}) {
    EXPECT_THROW(ReductionTree{fan_in}, Error);
  }
}

}  // namespace
}  // namespace isoshard
