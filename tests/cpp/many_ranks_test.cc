// The real scheduler and reductions, on ranks that are simulated by threads.
#include <bit>
#include <latch>

#include "isoshard/clipping.h"
#include "isoshard/error.h"
#include "local_ranks.h"

namespace isoshard {
namespace {

struct Arrangement {
  const char* name;
  int ranks;
  Strategy strategy;
  int replicas;
  int widest_collective;
};

class ManyRanks : public testing::TestWithParam<Arrangement> {};

TEST_P(ManyRanks, GiveThePlainBitsAndASteadyPassTakesOneRoundOfFewSmallMessages) {
  const Arrangement& set_up = GetParam();
  constexpr int kLayers = 4;
  const LayerGradients expected = plain_sum(kLayers, first_micro_batches(2 * set_up.ranks));
  const LocalCluster cluster(unruly(set_up.ranks, set_up.replicas));
  on_threads(set_up.ranks, [&](int rank) {
    const Engine engine = Engine::over(cluster.connect(rank));
    const LayerStack model(engine, kLayers, set_up.strategy, set_up.replicas);
    Traffic before;
    for (int step = 0; step < 3; ++step) {
      before = engine.traffic();
      model.zero_grad();
      model.backward(rank);
      model.backward(set_up.ranks + rank);
      EXPECT_TRUE(model.has(expected)) << "rank " << rank << ", step " << step;
    }
    const Traffic after = engine.traffic();
    const std::int64_t messages = after.control_messages - before.control_messages;
    EXPECT_LE(after.rounds - before.rounds, 2 * 2);
    EXPECT_LE(messages, 2 * 2 * std::bit_width<unsigned>(set_up.ranks));
    EXPECT_LT(after.control_bytes - before.control_bytes, 300 * messages);
  });
  EXPECT_EQ(cluster.widest_collective(), set_up.widest_collective);
}

INSTANTIATE_TEST_SUITE_P(, ManyRanks,
                         testing::Values(Arrangement{"FullSharding", 64, Strategy::Shard, 1, 64},
                                         Arrangement{"Hsdp8By8", 64, Strategy::Shard, 8, 8},
                                         Arrangement{"Hsdp5By3", 15, Strategy::Shard, 5, 5},
                                         Arrangement{"Replicated", 67, Strategy::Replicate, 1, 67}),
                         [](const auto& info) { return info.param.name; });

TEST(Replay, ARankThatFirstSkipsALayerAtStepOneThousandIsNamedOnEveryRank) {
  constexpr int kRanks = 3;
  const LayerGradients expected = plain_sum(4, first_micro_batches(kRanks));
  const LocalCluster cluster({.ranks = kRanks, .settings = unruly(kRanks).settings});
  on_threads(kRanks, [&](int rank) {
    const LayerStack model(Engine::over(cluster.connect(rank)), 4);
    for (int step = 1; step < 1000; ++step) model.backward(rank);
    const std::string failure = failure_of([&] { model.backward(rank, /*skipped_layer=*/rank == 2 ? 2 : 0); });
    EXPECT_NE(failure.find("Rank 0 is gathering unit 'layer 2' for a forward, and rank 2 is gathering unit 'layer 3'"),
              std::string::npos)
        << failure;
    model.zero_grad();
    model.backward(rank);
    EXPECT_TRUE(model.has(expected));
  });
}

TEST(NativeReduction, SendsOnlyShardsBetweenReplicas) {
  const auto bytes_sent = [](int replicas) {
    LocalCluster::Options options = unruly(2 * replicas);
    options.settings.native_reduction = true;
    const LocalCluster cluster(options);
    const at::Tensor expected = plain_sum(1, first_micro_batches(options.ranks))[0][0].narrow(0, 0, kWidth / 2);
    std::int64_t bytes = 0;
    on_threads(options.ranks, [&](int rank) {
      const Engine engine = Engine::over(cluster.connect(rank));
      const LayerStack model(engine, 1, Strategy::Shard, replicas);
      model.backward(rank);
      if (rank > 0) return;
      EXPECT_TRUE(model.stores[0]->gradients()[0].allclose(expected, 1e-4, 1e-4));
      bytes = engine.traffic().exchange_bytes;
    });
    EXPECT_EQ(cluster.widest_collective(), replicas);
    return bytes;
  };
  // Half of the unit within the replica, and under twice the other half in a ring between replicas.
  const std::int64_t unit = 4 * kWidth * (kWidth + 1);
  EXPECT_LT(bytes_sent(2), unit * 11 / 10);
  EXPECT_LT(bytes_sent(16), unit * 16 / 10);
}

// As in a mixture of experts: each layer's weight lies on all ranks, and its bias on the even or the odd ones.
TEST(ParameterGroups, OfOneUnitLieOnTheirOwnMeshesAndReplayOnEach) {
  constexpr int kRanks = 6;
  constexpr int kLayers = 3;
  const LocalCluster world(unruly(kRanks));
  const std::array halves{LocalCluster(unruly(kRanks / 2, 1)), LocalCluster(unruly(kRanks / 2, 2))};
  const LayerGradients over_all = plain_sum(kLayers, first_micro_batches(kRanks));
  const std::array over_half{plain_sum(kLayers, {0, 2, 4}), plain_sum(kLayers, {1, 3, 5})};
  on_threads(kRanks, [&](int rank) {
    const Engine dense = Engine::over(world.connect(rank));
    const Engine experts = dense.on_mesh(halves.at(rank % 2).connect(rank / 2));
    std::vector<std::pair<std::string, Unit>> units;
    std::vector<std::array<std::shared_ptr<LayerStore>, 2>> stores;
    for (int layer = 0; layer < kLayers; ++layer) {
      const std::vector<at::Tensor> weights = weights_of_layer(layer);
      const auto& [weight, bias] =
          stores.emplace_back(std::array{std::make_shared<LayerStore>(std::vector{weights[0]}, rank, kRanks),
                                         std::make_shared<LayerStore>(std::vector{weights[1]}, rank / 2, kRanks / 2)});
      units.emplace_back(std::to_string(layer), Unit("", {{dense, weight}, {experts, bias}}));
      units.back().second.set_behaviour({.divide_factor = 1});
    }
    Unit::link(units);
    std::array<std::int64_t, 2> rounds{};
    for (int step = 0; step < 4; ++step) {
      rounds = {dense.traffic().rounds, experts.traffic().rounds};
      at::Tensor x = micro_batch(rank);
      for (int layer = 0; layer < kLayers; ++layer) {
        units[layer].second.before_forward();
        x = apply_layer(x, {stores[layer][0]->shown()[0], stores[layer][1]->shown()[0]});
        if (layer > 0) x = units[layer].second.after_forward({x}).front();
      }
      units[0].second.after_forward({x}).front().square().sum().backward();
      for (int layer = 0; layer < kLayers; ++layer) {
        EXPECT_TRUE(stores[layer][0]->has_own_rows_of({over_all[layer][0]}));
        EXPECT_TRUE(stores[layer][1]->has_own_rows_of({over_half.at(rank % 2)[layer][1]}));
        for (const auto& store : stores[layer]) store->zero_grad();
      }
    }
    EXPECT_EQ(dense.traffic().rounds - rounds[0], 2);
    EXPECT_EQ(experts.traffic().rounds - rounds[1], 2);
  });
}

TEST(ParameterGroups, OnUnrelatedEnginesAreRefused) {
  const auto store = [] { return std::make_shared<LayerStore>(weights_of_layer(0), 0, 1); };
  EXPECT_THROW(Unit("layer", {{Engine(), store()}, {Engine(), store()}}), Error);
}

TEST_P(ManyRanks, AccumulateInAnyOrderWithoutAWordAndReduceInTheOrderOfK) {
  const int ranks = GetParam().replicas * 3;
  // Some are missing from the middle, and the last wave is short.
  std::vector<std::int64_t> micro_batches = first_micro_batches(3 * ranks + 1);
  std::erase_if(micro_batches, [](std::int64_t k) { return k % 5 == 1; });
  const LayerGradients expected = plain_sum(2, micro_batches);
  const LocalCluster cluster(unruly(ranks));
  on_threads(ranks, [&](int rank) {
    const Engine engine = Engine::over(cluster.connect(rank));
    const LayerStack model(engine, 2, GetParam().strategy, GetParam().replicas);
    const Traffic before = engine.traffic();
    for (auto k = micro_batches.rbegin(); k != micro_batches.rend(); ++k) {
      for (int layer = 0; layer < 2 && *k % ranks == rank; ++layer) {
        Step::submit(*k, model.units[layer], plain_gradients(2, *k)[layer]);
      }
    }
    EXPECT_EQ(engine.traffic().rounds + engine.traffic().transfers, before.rounds + before.transfers);
    EXPECT_THROW(Step::submit(rank + 1, model.units[0], weights_of_layer(0)), Error);
    EXPECT_THROW(Step::submit(9 * ranks + rank, model.units[0], {at::ones({1}), at::ones({1})}), Error);
    model.units[0].start_reduce();
    // Ranks need not wait at the same point.
    if (rank % 2 == 0) model.units[0].finish_reduce();
    engine.share("something else", "");
    model.units[0].finish_reduce();
    EXPECT_TRUE(model.has(expected)) << "rank " << rank;
  });
}

TEST(Pipelines, WavesThatAreSetAsideInAnyOrderAreSummedInTheOrderOfK) {
  constexpr int kRanks = 3;
  const LayerGradients expected = plain_sum(2, first_micro_batches(3 * kRanks));
  const LocalCluster cluster(unruly(kRanks));
  on_threads(kRanks, [&](int rank) {
    const Engine engine = Engine::over(cluster.connect(rank));
    const LayerStack model(engine, 2);
    const Step step(engine, model.units, {});
    for (const int wave : {-1, 2, 0, 1}) {
      step.hold(wave * kRanks + rank);
      model.backward(wave * kRanks + rank);
    }
    step.hold(std::nullopt);
    for (const int wave : {0, 1, 2}) step.submit(step.micro_batch(wave));
    model.units[0].start_reduce();
    model.units[0].finish_reduce();
    EXPECT_TRUE(model.has(expected)) << "rank " << rank;
  });
}

TEST(Pipelines, TheNormSpansTheStagesEvenOneWithNoGradients) {
  const LocalCluster cluster(unruly(3));
  on_threads(3, [&](int stage) {
    const std::vector<Gradients> own{{.tensors = {at::full({stage == 1 ? 0 : 1}, stage == 0 ? 3.0 : 4.0)}}};
    const ClipOptions options{.max_norm = 1, .stages = Engine::over(cluster.connect(stage))};
    EXPECT_EQ(queue_clipping(own, options).norm.item<double>(), 5);
  });
}

TEST(Joining, ARankWithNoInputsGetsTheSumOfTheOthers) {
  const LayerGradients expected = plain_sum(2, {0, 2});
  const LocalCluster cluster(unruly(3));
  on_threads(3, [&](int rank) {
    const Engine engine = Engine::over(cluster.connect(rank));
    const LayerStack model(engine, 2, Strategy::Replicate);
    if (rank == 1) {
      Step(engine, model.units, {}).stand_by(/*has_joined=*/true);
    } else {
      model.backward(rank);
    }
    EXPECT_TRUE(model.has(expected)) << "rank " << rank;
  });
}

TEST(Control, CombinesMessagesAndTalliesOnAnyNumberOfRanks) {
  for (const int ranks : {1, 2, 3, 5, 6, 7, 12, 33, 100}) {
    const LocalCluster cluster(unruly(ranks, ranks));
    on_threads(ranks, [&](int rank) {
      const std::unique_ptr<Network> network = cluster.connect(rank);
      const Bundle all =
          network->share(std::to_string(rank / 4), {{rank, 1}, std::vector<std::int64_t>(rank % 2, rank)});
      EXPECT_EQ(std::ssize(all.messages.runs()), (ranks + 3) / 4);
      for (int other = 0; other < ranks; ++other) EXPECT_EQ(all.messages[other], std::to_string(other / 4));
      EXPECT_EQ(all.tally.sums, (std::vector<std::int64_t>{ranks * (ranks - 1) / 2, ranks}));
      EXPECT_EQ(all.tally.maxima, std::vector<std::int64_t>(ranks > 1 ? 1 : 0, ranks - 1 - ranks % 2));
      EXPECT_LE(network->traffic().control_messages, std::bit_width<unsigned>(ranks));
    });
  }
}

TEST(Topology, EachCommunicatorJoinsItsOwnRanks) {
  const LocalCluster cluster({.ranks = 12, .ranks_per_host = 8});
  on_threads(12, [&](int rank) {
    const std::unique_ptr<Network> network = cluster.connect(rank);
    const auto members_of = [&](Communicator& group) {
      return group.all_reduce(at::full({1}, 1 << rank, at::kLong), Reduction::Sum).wait().bytes.item<std::int64_t>();
    };
    EXPECT_EQ(members_of(network->shards(3)), 0b111 << (rank / 3 * 3));
    EXPECT_EQ(members_of(network->replicas(3)), 0b001001001001 << (rank % 3));
    EXPECT_EQ(members_of(network->shards(network->ranks_per_host())), 0b1111 << (rank / 4 * 4));
  });
}

TEST(Work, CanBePolledAndComesAtTheSameAddressEachTime) {
  const LocalCluster cluster({.ranks = 2});
  std::latch has_polled(1);
  on_threads(2, [&](int rank) {
    const std::unique_ptr<Network> network = cluster.connect(rank);
    const Layout layout({{2, 64}}, 2);
    const auto start = [&] { return network->world().all_gather(layout, c10::kCPU, [](auto&, auto&) {}); };
    if (rank == 1) has_polled.wait();
    Work work = start();
    if (rank == 0) {
      EXPECT_FALSE(work.is_complete());
      has_polled.count_down();
    }
    while (!work.is_complete()) std::this_thread::yield();
    const void* const address = work.wait().bytes.const_data_ptr();
    for (int step = 0; step < 3; ++step) {
      network->share("");
      EXPECT_EQ(start().wait().bytes.const_data_ptr(), address);
    }
  });
}

}  // namespace
}  // namespace isoshard
