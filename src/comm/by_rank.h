// A value for each rank. Neighbours with equal values share one entry, so ranks that agree cost what one rank does.
#pragma once

#include <algorithm>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace isoshard {

template <typename T>
class ByRank {
 public:
  // Ranks from `first` up to, and not including, `end`.
  struct Run {
    int first = 0;
    int end = 0;
    T value{};

    bool operator==(const Run&) const = default;
    auto fields() { return std::tie(first, end, value); }
  };

  // Runs may come in any order, and must not overlap.
  void add(int first, int end, T value) {
    auto run = runs_.insert(run_after(first), {first, end, std::move(value)});
    if (run != runs_.begin() && joins(*std::prev(run), *run)) run = absorb_next(std::prev(run));
    if (std::next(run) != runs_.end() && joins(*run, *std::next(run))) absorb_next(run);
  }

  const std::vector<Run>& runs() const { return runs_; }
  const T& front() const { return runs_.front().value; }
  const T& operator[](int rank) const { return std::prev(run_after(rank))->value; }

  bool has(int rank) const { return run_after(rank) != runs_.begin() && rank < std::prev(run_after(rank))->end; }
  int count() const {
    int ranks = 0;
    for (const Run& run : runs_) ranks += run.end - run.first;
    return ranks;
  }

  // The first run whose value passes, or null.
  template <typename Test>
  const Run* find(const Test& test) const {
    const auto run = std::ranges::find_if(runs_, [&](const Run& r) { return test(r.value); });
    return run == runs_.end() ? nullptr : &*run;
  }

  template <typename Test>
  bool all(const Test& test) const {
    return find([&](const T& value) { return !test(value); }) == nullptr;
  }

  template <typename Change>
  auto map(const Change& change) const {
    ByRank<std::decay_t<std::invoke_result_t<Change, const T&>>> result;
    for (const Run& run : runs_) result.add(run.first, run.end, change(run.value));
    return result;
  }

  bool operator==(const ByRank&) const = default;
  auto fields() { return std::tie(runs_); }

 private:
  static bool joins(const Run& lower, const Run& higher) {
    return lower.end == higher.first && lower.value == higher.value;
  }

  auto absorb_next(typename std::vector<Run>::iterator run) {
    run->end = std::next(run)->end;
    return std::prev(runs_.erase(std::next(run)));
  }

  auto run_after(int rank) const {
    return std::partition_point(runs_.begin(), runs_.end(), [&](const Run& run) { return run.first <= rank; });
  }

  std::vector<Run> runs_;
};

}  // namespace isoshard
