#include <ATen/core/functional.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>

#include "parity/diagnosis.h"

namespace isoshard::parity {
namespace {

// These rest on statistics, which a pattern can explain better.
bool is_open(const Verdict& verdict) { return verdict.cause >= Cause::ConstantFactor; }

void name_untied(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts) {
  for (const BrokenTie& tie : evidence.broken_ties) {
    const bool adds_up = tie.joint_error <= expectation.widest_limit;
    if (!tie.is_recorded && !adds_up) continue;
    const Naming naming{
        Cause::Untied,
        c10::str("'", c10::Join("' and '", tie.names), "' are one weight in ",
                 evidence.runs.at(1 - tie.untied_run).name, ", and apart in ", evidence.runs.at(tie.untied_run).name,
                 adds_up ? ", where their gradients add up to the tied one's." : "."),
        "Tie them again after to_empty, loading or resizing, and wrap their modules in one unit."};
    for (Verdict& verdict : verdicts) {
      const bool is_in_tie = std::ranges::find(tie.names, verdict.name) != tie.names.end();
      if (is_in_tie) naming.give_to(verdict, tie.is_recorded ? Confidence::Certain : Confidence::Likely);
    }
  }
}

// A rare token's row comes from one micro-batch. So it is parallel in both runs, and shows that micro-batch's weight.
std::optional<Naming> naming_by_rows(const Pair& table, const Evidence& evidence, const Expectation& expectation) {
  constexpr std::size_t kFewestRows = 4;
  // A table that is also the head has a gradient in every row, and those of rare tokens are parallel for any data.
  if (std::min(table.sides[0].survey.nonzeros, table.sides[1].survey.nonzeros) > table.elements / 50 * 49) return {};
  const RowPattern& rows = table.rows;
  const double tolerance = std::clamp(expectation.typical_limit, 1e-3, 0.1);
  const auto parallel =
      c10::filter(rows.fits, [&](const RowFit& fit) { return fit.factor > 0 && fit.error_left < tolerance; });
  if (parallel.size() < std::max(kFewestRows, rows.fits.size() / 10)) return {};
  const std::vector<double> factors = c10::fmap(parallel, [](const RowFit& fit) { return fit.factor; });
  const double usual = quantile(factors, 0.5);
  const auto scaled = static_cast<std::size_t>(std::ranges::count_if(parallel, [&](const RowFit& fit) {
    return std::abs(std::log(fit.factor / usual)) > std::max(6 * fit.error_left, 1.5 * tolerance);
  }));

  const auto has_own = [&](std::size_t run) { return rows.alone.at(run) >= 3 && rows.share_alone.at(run) > 0.005; };
  const auto only_in = [&](std::size_t run) {
    return c10::str(rows.alone.at(run), " rows of '", table.name, "' have a gradient in ", evidence.runs.at(run).name,
                    " alone, and ", parallel.size(), " others are parallel in both runs. ");
  };
  if (has_own(1) && rows.alone[0] == 0 && std::abs(std::log(usual)) < tolerance) {
    return Naming{Cause::StaleGradients, only_in(1) + "So it holds the same gradient, plus that of other data.",
                  "Call zero_grad before the step's first backward. An extra micro-batch would look the same."};
  }
  for (const std::size_t run : {0, 1}) {
    if (!has_own(run) || rows.alone.at(1 - run) > 0) continue;
    return Naming{Cause::MicroBatchWeights,
                  only_in(run) + "So part of the data is missing from " + evidence.runs.at(1 - run).name + ".",
                  "Look for a dropped micro-batch, a zero_grad between backwards, or a last backward under no_sync."};
  }
  if (rows.alone[0] + rows.alone[1] > 0 || scaled < std::max(kFewestRows, parallel.size() / 12)) return {};
  return Naming{Cause::MicroBatchWeights,
                c10::str(parallel.size(), " rows of '", table.name, "' are parallel in both runs, by factors from ",
                         number(quantile(factors, 0.04)), " to ", number(quantile(factors, 0.96)),
                         ". So the same data is weighted otherwise."),
                "Look for a repeated micro-batch, or a mean of means over unequal ones. Divide the summed loss by the "
                "whole step's token count, as isoshard.StepLoss does."};
}

void name_by_rows(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts) {
  const bool has_factor = expectation.common_factor.has_value();
  if (expectation.typical_error < std::max(1.5 * expectation.rounding(), 1e-4)) return;
  for (std::size_t index = 0; index < verdicts.size(); ++index) {
    const Pair& table = evidence.pairs[index];
    if (!table.is_table() || !(is_open(verdicts[index]) || expectation.is_all_off)) continue;
    const std::optional<Naming> naming = naming_by_rows(table, evidence, expectation);
    if (!naming) continue;
    for (Verdict& verdict : verdicts) {
      if (is_open(verdict) && (is_finding(verdict.cause) || has_factor)) naming->give_to(verdict);
    }
    return naming->give_to(verdicts[index]);
  }
}

// The same for one parameter in every block.
std::string role_of(const Pair& pair) {
  std::string role = pair.name;
  std::erase_if(role, [](unsigned char symbol) { return std::isdigit(symbol) != 0; });
  return role;
}

// A parameter that a kind of layer left out of the reduction has one rank's gradient. All of its kind are then off, by
// no one factor, while the gradients that pass through them are right.
class Unreduced {
 public:
  Unreduced(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts)
      : evidence_(evidence), expectation_(expectation), verdicts_(verdicts) {}

  void name() const {
    std::map<std::string, std::vector<std::size_t>> kinds;
    for (std::size_t index = 0; index < verdicts_.size(); ++index) {
      const Pair& pair = evidence_.pairs[index];
      if (!pair.distance || !is_open(verdicts_[index])) continue;
      if (pair.distance->norms[0] <= 4 * expectation_.negligible_norm(pair)) continue;
      // Tensor parallelism leaves these whole on each rank, so they are the ones that get forgotten.
      if (pair.is_norm()) kinds[""].push_back(index);
      if (pair.dimensions() == 1 || pair.is_router()) kinds[role_of(pair)].push_back(index);
    }
    std::vector<std::size_t> struck;
    for (const auto& [role, members] : kinds) {
      if ((role.empty() || members.size() > 2) && is_struck(members, role.empty()))
        struck.insert(struck.end(), members.begin(), members.end());
    }
    // A matrix that is off too may be the origin of it all.
    for (std::size_t index = 0; index < verdicts_.size(); ++index) {
      const bool is_other = std::ranges::find(struck, index) == struck.end();
      if (is_other && verdicts_[index].cause == Cause::Unexplained && evidence_.pairs[index].dimensions() > 1) return;
    }
    for (const std::size_t index : struck) {
      Naming{Cause::NotReduced,
             c10::str("It is ", percent(verdicts_[index].relative_error),
                      " off, by no one factor. So are the others of its kind, and the layers around them agree. That "
                      "is what one rank's own gradient looks like."),
             "Sum or average these gradients over ranks. Look for ignored parameters, ones added after wrapping, and "
             "norms under sequence parallelism."}
          .give_to(verdicts_[index]);
    }
    for (std::size_t index = 0; index < verdicts_.size() && !struck.empty(); ++index) {
      Verdict& verdict = verdicts_[index];
      if (evidence_.pairs[index].dimensions() != 1 || !is_open(verdict) || !is_finding(verdict.cause)) continue;
      const Verdict& first = verdicts_[struck.front()];
      if (evidence_.pairs[index].is_norm() && evidence_.pairs[struck.front()].is_norm()) {
        Naming{first.cause, "It is off as the other norms are.", first.fix}.give_to(verdict);
      }
    }
  }

 private:
  template <typename Measure>
  double quantile_of(const std::vector<std::size_t>& members, double share, const Measure& measure) const {
    const auto measured = [&](std::size_t index) {
      return measure(evidence_.pairs[index].distance.value_or(Distance()));
    };
    return quantile(c10::fmap(members, measured), share);
  }

  bool is_struck(const std::vector<std::size_t>& members, bool are_all_norms) const {
    const auto error = [](const Distance& distance) { return distance.relative_error(); };
    const auto error_left = [](const Distance& distance) { return distance.error_after_factor(); };
    const double noise = std::max({expectation_.typical_error, expectation_.rounding(), 1e-3});
    const bool has_finding =
        std::ranges::any_of(members, [&](std::size_t index) { return is_finding(verdicts_[index].cause); });
    const double typical = quantile_of(members, 0.5, error);
    if (!has_finding &&
        !(are_all_norms && members.size() > 2 && typical > 3 * std::max(noise, expectation_.high_error)))
      return false;
    if (quantile_of(members, 0.2, error) < 2 * noise || quantile_of(members, 0.5, error_left) < 2.5 * noise)
      return false;
    if (!expectation_.is_narrow_norm(evidence_.pairs[members.front()])) return true;
    // LayerNorm's 16-bit sums spoil its biases first, so one role is not enough.
    if (!are_all_norms) return false;
    // They also fall short. One rank's gradient is no smaller than the mean, and its
    // part of a sum is near its share.
    const double length = quantile_of(members, 0.5, [](const Distance& d) { return std::abs(d.factor()); });
    const double along = quantile_of(members, 0.5, [](const Distance& d) { return std::abs(d.factor()) * d.cosine; });
    const int ranks = std::max(evidence_.runs[0].ranks, evidence_.runs[1].ranks);
    const bool is_share = ranks > 1 ? std::abs(std::log(along * ranks)) < 0.7 : members.size() > 2;
    return typical > 16 * expectation_.rounding() && (length > 0.97 || (along < 0.6 && is_share));
  }

  const Evidence& evidence_;
  const Expectation& expectation_;
  std::vector<Verdict>& verdicts_;
};

}  // namespace

void name_patterns(const Evidence& evidence, const Expectation& expectation, std::vector<Verdict>& verdicts) {
  if (evidence.runs[0].holds_weights || evidence.runs[1].holds_weights) return;
  name_untied(evidence, expectation, verdicts);
  const auto has_other_weights = [](const Verdict& verdict) { return verdict.cause == Cause::DifferentWeights; };
  if (std::ranges::any_of(verdicts, has_other_weights)) return;
  name_by_rows(evidence, expectation, verdicts);
  if (!expectation.is_all_off && !expectation.common_factor) Unreduced(evidence, expectation, verdicts).name();
}

}  // namespace isoshard::parity
