#include <algorithm>
#include <cmath>

#include "parity/diagnosis.h"

namespace isoshard::parity {
namespace {

using c10::str;

constexpr const char* kShardFix =
    "Check the code that gathers, saves or loads shards. For a DTensor, use full_tensor(), or let "
    "isoshard.dump_gradients do it.";
constexpr const char* kSameModelFix = "Build the same model in both runs, with the same layers frozen and used.";

std::string rows_of(const Shard& shard) {
  return str("rows ", shard.rows.first, " to ", shard.rows.first + shard.rows.count - 1, ", rank ", shard.owner,
             "'s shard of ", shard.ranks, ",");
}

// Each rule returns whether it applies. They are tried from the plainest evidence to the most statistical.
class Rules {
 public:
  Rules(const Pair& pair, const Evidence& evidence, const Expectation& expectation, Verdict& verdict)
      : pair_(pair),
        runs_(evidence.runs),
        expectation_(expectation),
        verdict_(verdict),
        holds_weights_(runs_[0].holds_weights || runs_[1].holds_weights) {}

  void apply(bool any_weights_differ) {
    if (is_reshaped() || is_not_finite() || is_one_sided() || is_all_zero() || has_other_weights()) return;
    if (!pair_.distance || pair_.distance->unequal == 0) return;
    if (has_moved_shard() || has_lost_shard()) return;
    if (any_weights_differ && is_out_of_range()) {
      blame_weights("It follows from other parameters, whose weights differ.", Confidence::Likely);
    } else if (!has_narrow_norm() && !has_factor() && !has_narrow_table()) {
      is_out_of_range() ? leave_unexplained() : accept();
    }
  }

 private:
  bool find(Cause cause, Confidence confidence, std::string explanation, std::string fix) {
    Naming{cause, std::move(explanation), std::move(fix)}.give_to(verdict_, confidence);
    return true;
  }

  const Side& side(std::size_t index) const { return pair_.sides.at(index); }
  const std::string& run(std::size_t index) const { return runs_.at(index).name; }
  double error() const { return pair_.distance->relative_error(); }

  bool is_out_of_range() const {
    return error() > verdict_.expected.high && pair_.distance->difference > expectation_.negligible_norm(pair_);
  }

  bool is_reshaped() {
    if (!side(0).has_values || !side(1).has_values || side(0).shape == side(1).shape) return false;
    const std::string shapes = str("Its shape is ", at::IntArrayRef(side(0).shape), " in ", run(0), " and ",
                                   at::IntArrayRef(side(1).shape), " in ", run(1), ".");
    for (const std::size_t part : {0, 1}) {
      const auto ranks =
          ranks_that_cut(side(1 - part).shape, side(part).shape, likely_rank_counts(runs_[0].ranks, runs_[1].ranks));
      // A dump is whole, whatever its shape.
      if (!ranks || runs_.at(part).ranks > 0) continue;
      return find(Cause::MissingShard, Confidence::Likely,
                  str(shapes, " The smaller is the size of one shard of ", *ranks,
                      ", so it was saved without the others, or the layer was resized."),
                  kShardFix);
    }
    return find(Cause::Reshaped, Confidence::Certain, shapes,
                "Build the same model in both runs, and save tensors in their parameters' shapes.");
  }

  bool is_not_finite() {
    std::string where;
    for (const std::size_t index : {0, 1}) {
      const Survey& found = side(index).survey;
      if (found.nans + found.infinities == 0) continue;
      where += str(where.empty() ? "" : " ", "In ", run(index), " it has ", found.nans, " NaN and ", found.infinities,
                   " infinite values.");
    }
    // A model's state may hold masks of -inf.
    const bool is_mask = holds_weights_ && pair_.distance && pair_.distance->unequal == 0 && side(0).survey.nans == 0;
    return !where.empty() && !is_mask &&
           find(Cause::NonFinite, Confidence::Certain, where,
                "Find the first such operator with torch.autograd.detect_anomaly(). In float16, lower the loss scale "
                "or use bfloat16.");
  }

  // No gradient, an empty one and zeros all move nothing.
  bool is_one_sided() {
    if (side(0).has_values == side(1).has_values) return false;
    const std::size_t lacking = side(0).has_values ? 1 : 0;
    if (side(lacking).is_listed) {
      return side(1 - lacking).survey.nonzeros > 0 &&
             find(Cause::MissingParameter, Confidence::Certain,
                  str("It has no gradient in ", run(lacking), ", so it is frozen or unused there."), kSameModelFix);
    }
    return find(lacking == 1 ? Cause::MissingParameter : Cause::ExtraParameter, Confidence::Certain,
                str("It is in ", run(1 - lacking), " and not in ", run(lacking), "."), kSameModelFix);
  }

  bool is_all_zero() {
    if (!pair_.distance || pair_.distance->difference <= expectation_.negligible_norm(pair_)) return false;
    if (side(0).survey.nonzeros > 0 && side(1).survey.nonzeros > 0) return false;
    // A few small numbers can be zero by chance.
    if (pair_.elements < 4 && !is_out_of_range()) return false;
    return find(Cause::AllZero, Confidence::Certain,
                str("It is all zero in ", run(side(0).survey.nonzeros == 0 ? 0 : 1), " alone."),
                holds_weights_ ? "Check that it was initialised or loaded."
                               : "After set_gradient_divide_factor, NCCL's PreMulSum can return zeros in bfloat16: "
                                 "call isoshard.set_gradient_reduce_sum(model) in its place, and run `isoshard "
                                 "doctor`. Otherwise, dump before zero_grad, and look for a detach. In float16, tiny "
                                 "gradients underflow: use a loss scale.");
  }

  bool blame_weights(const char* explanation, Confidence confidence) {
    return find(Cause::DifferentWeights, confidence, explanation,
                "Start both runs from the same weights, by one seed or one checkpoint, and dump before the first "
                "optimizer step. Until then the gradients cannot be compared.");
  }

  bool has_other_weights() {
    return pair_.weights_differ.value_or(false) &&
           blame_weights("The runs have different weights for it.", Confidence::Certain);
  }

  bool has_lost_shard() {
    for (const std::size_t index : {0, 1}) {
      const std::optional<LostShard>& lost = side(index).lost;
      if (!lost || lost->norm_elsewhere <= expectation_.negligible_norm(pair_)) continue;
      // One unit that a ReLU turned off, or one expert that got no token, is not a shard.
      const bool is_small = lost->nonzeros_elsewhere < 4 || lost->shard.rows.count == 1;
      if (is_small && !is_out_of_range()) continue;
      // Other data touches other rows of a table.
      const double rest = std::sqrt(std::max(0.0, std::pow(error(), 2) - std::pow(share_of(*lost), 2)));
      if (rest > verdict_.expected.high + 1e-6 &&
          (expectation_.is_all_off || (pair_.is_table() && 2 * share_of(*lost) < rest))) {
        continue;
      }
      return find(Cause::MissingShard, Confidence::Likely,
                  str("In ", run(index), ", ", rows_of(lost->shard), " are zero."), kShardFix);
    }
    return false;
  }

  double share_of(const LostShard& lost) const { return lost.norm_elsewhere / pair_.distance->norms[0]; }

  bool has_moved_shard() {
    const double limit = expectation_.usual_limit(pair_);
    if (!pair_.moved || error() <= limit || pair_.distance->difference <= expectation_.negligible_norm(pair_))
      return false;
    // Rows that resemble each other also match by chance, when all are off by a factor.
    if (pair_.distance->error_after_factor() < pair_.moved->error_there) return false;
    // Where everything differs, a few numbers can match roughly by chance.
    const bool is_rough = pair_.moved->error_there > std::min(limit, 0.1);
    const bool is_one_rank = runs_[0].ranks == 1 && runs_[1].ranks == 1;
    const bool is_tiny = pair_.moved->shard.rows.count * pair_.elements / side(0).shape[0] < 8;
    if (is_rough && (is_one_rank || pair_.dimensions() == 1)) return false;
    if (is_tiny && pair_.moved->error_there > 2 * expectation_.typical_error + 2 * expectation_.rounding())
      return false;
    if (is_rough && (pair_.moved->shard.rows.count < 4 || side(0).lost || side(1).lost)) return false;
    const bool is_small = pair_.moved->shard.rows.count * pair_.elements / side(0).shape[0] < 16;
    if (is_rough && (expectation_.is_all_off || (is_small && expectation_.typical_error > 0.1))) return false;
    return find(Cause::MisplacedShard, Confidence::Likely,
                str("In one run, ", rows_of(pair_.moved->shard), " hold what the other has from row ",
                    pair_.moved->from_row, " on."),
                kShardFix);
  }

  bool has_factor() {
    const Distance& distance = *pair_.distance;
    if (distance.norms[0] == 0 || distance.norms[1] == 0) return false;
    constexpr double kFromCosine = 1e-6;  // What is lost in taking an error from a cosine.
    if (const std::optional<double> factor = expectation_.common_factor) {
      const double ratio = distance.norms[1] / distance.norms[0] / *factor;
      const double left = std::sqrt(std::max(0.0, 1 - 2 * distance.cosine * ratio + ratio * ratio));
      if (left <= verdict_.expected.high + kFromCosine && left < error()) return blame_factor(*factor);
    }
    if (expectation_.is_all_off) return false;
    const double limit = expectation_.usual_limit(pair_);
    const double left = distance.error_after_factor();
    // A layer that was measured to be noisier than the others is as noisy under a factor.
    const double noise = !pair_.healthy_errors.empty() && is_out_of_range() ? verdict_.expected.high : limit;
    const bool is_parallel = pair_.elements >= 8 && left <= std::min(noise, 0.2) + kFromCosine && 4 * left < error();
    return is_parallel && error() > limit && limit > 0 && blame_factor(distance.factor());
  }

  bool blame_factor(double factor) {
    const bool second_is_larger = std::abs(factor) > 1;
    const double times = second_is_larger ? factor : 1 / factor;
    const double slack = std::max(1e-4, std::min(0.1, 4 * expectation_.rounding() + expectation_.typical_error / 2));
    const auto is_near = [&](double value) { return value > 1 && std::abs(times / value - 1) < slack; };
    const std::string explanation = str("It is ", number(times), " times as large in ", run(second_is_larger ? 1 : 0),
                                        " as in ", run(second_is_larger ? 0 : 1), ", and otherwise the same.");
    std::string fix = "Normalise the loss in the same way in both runs, and compare before clipping.";
    if (is_near(runs_[0].ranks) || is_near(runs_[1].ranks)) {
      fix =
          "That is the number of ranks, so one run probably sums over ranks and the other takes their mean. Call "
          "isoshard.set_gradient_reduce_sum(model) in both or in neither. As many accumulation steps would look the "
          "same.";
    } else if (times > 100 && is_near(std::exp2(std::round(std::log2(times))))) {
      fix =
          "That is a power of two, so it is probably a loss scale: call scaler.unscale_(optimizer) before comparing. "
          "A sum over that many tokens against their mean would look the same.";
    } else if (is_near(std::round(times))) {
      fix =
          str("That is a whole number, so one run probably takes a sum where the other takes a mean: over gradient "
              "accumulation steps, ranks or tokens. Divide that run's loss by ",
              number(std::round(times)), ".");
    }
    find(Cause::ConstantFactor, Confidence::Likely, explanation, fix);
    verdict_.factor = factor;
    return true;
  }

  // Noise averages out in the rows of frequent tokens. The error of a 16-bit running sum grows there. So does that of
  // a ReLU's flips, which shows in other layers too.
  bool has_narrow_table() {
    const RowPattern& rows = pair_.rows;
    if (rows.profile.empty() || holds_weights_ || pair_.distance->cosine < 0.3) return false;
    const double rounding = std::max(expectation_.rounding(), rounding_of(at::kHalf));
    const double typical = expectation_.typical_error;
    if (expectation_.is_all_off) return false;
    // In fp32 a 16-bit sum would show in the digits.
    if (expectation_.rounding() < rounding && side(0).has_short_values == false && side(1).has_short_values == false) {
      return false;
    }
    const std::optional<bool> first = side(0).has_short_values;
    const std::optional<bool> second = side(1).has_short_values;
    const bool one_is_short = first && second && *first != *second;
    const double noise = one_is_short ? typical : expectation_.high_error;
    const double steepness = pair_.is_table() ? 1.5 : 4;
    const bool grows = rows.heaviest_error > std::max({3 * rounding, 2 * noise, steepness * rows.median_error}) &&
                       (pair_.is_table() || is_out_of_range());
    // Where all rows are frequent, none stands out.
    // A large error of this kind comes from sums that have stopped growing.
    const bool may_be_rounding = error() < 0.08 || pair_.distance->factor() < 0.97;
    const bool is_flat = pair_.is_table() && one_is_short && may_be_rounding &&
                         2 * rows.heaviest_error > rows.median_error &&
                         error() > std::max(4 * expectation_.rounding(), 6 * typical) && error() > rounding / 4;
    if (!grows && !is_flat) return false;
    verdict_.expected.high = std::min(verdict_.expected.high, std::max(3 * expectation_.rounding(), 2 * typical));
    return find(
        Cause::LowPrecisionAccumulation, grows ? Confidence::Likely : Confidence::Unknown,
        str("The rows with the largest gradients are off by ", percent(rows.heaviest_error), " and the median row by ",
            percent(rows.median_error), grows ? ", which shows that " : ", and it may be that ",
            one_is_short ? run(*first ? 0 : 1) : "one run",
            " sums the embedding's gradient in low precision, as FSDP2 does with 16-bit parameters."),
        "Call isoshard.set_embedding_accumulation(model, torch.float32) on that model. It works on stock "
        "FSDP2 and DDP.");
  }

  bool has_narrow_norm() {
    if (!expectation_.is_narrow_norm(pair_) || !is_out_of_range() || pair_.distance->cosine < 0.5) return false;
    // A sum that has stopped growing is too small throughout, but by no one factor.
    if (expectation_.common_factor || pair_.distance->error_after_factor() < 8 * expectation_.rounding()) return false;
    if (holds_weights_ || pair_.distance->factor() > 1 ||
        8 * expectation_.typical_error > expectation_.usual_limit(pair_))
      return false;
    return find(Cause::LowPrecisionAccumulation, Confidence::Unknown,
                str("In ", run(1), " it is ", percent(error()), " from ", run(0),
                    ". If a run was on the CPU, the likely cause is that LayerNorm's kernel there sums in its "
                    "input's dtype."),
                "Give the norm an fp32 input, as in F.layer_norm(x.float(), ...), or use RMSNorm, and compare again.");
  }

  void leave_unexplained() {
    const bool is_unrelated = std::abs(pair_.distance->cosine) < 0.3 && pair_.elements >= 32;
    if (is_unrelated && holds_weights_) {
      blame_weights("Its values in the two runs are unrelated.", Confidence::Likely);
      return;
    }
    std::string fix = "Compare each run with an fp64 one (--reference), or measure the range with isoshard.parity.";
    if (expectation_.guessed_fp32() && expectation_.typical_error < 0.1 && expectation_.typical_error > 1e-4) {
      fix = "If a run used autocast, say so with --dtype bfloat16; for TF32, use --dtype float16. " + fix;
    } else if (holds_weights_) {
      fix = "Training makes small differences grow. Compare the gradients of the first step.";
    } else if (expectation_.is_all_off) {
      fix = str("Most parameters differ, so check that the runs have the same ",
                pair_.weights_differ ? "" : "starting weights, ",
                "batches, loss and dropout seeds, and weight their micro-batches alike. ", fix);
    }
    find(Cause::Unexplained, Confidence::Unknown,
         str("In ", run(1), " it is ", percent(error()), " from ", run(0), ", where rounding gives up to ",
             percent(verdict_.expected.high), ", and no known fault fits."),
         fix);
  }

  void accept() {
    std::string explanation;
    if (error() > expectation_.usual_limit(pair_)) {
      explanation = "It is a small sum, or one whose terms nearly cancel, so rounding weighs more in it.";
    } else if (expectation_.is_narrow_norm(pair_) && error() > 12 * expectation_.rounding() &&
               error() > 12 * expectation_.typical_error) {
      explanation = "LayerNorm's CPU kernel sums in its input's dtype, so this grows with the number of tokens.";
    }
    find(Cause::Rounding, Confidence::Likely, explanation, "");
  }

  const Pair& pair_;
  const std::array<ComparedRun, 2>& runs_;
  const Expectation& expectation_;
  Verdict& verdict_;
  bool holds_weights_;
};

}  // namespace

void name_cause(const Pair& pair, const Evidence& evidence, const Expectation& expectation, bool any_weights_differ,
                Verdict& verdict) {
  Rules(pair, evidence, expectation, verdict).apply(any_weights_differ);
}

}  // namespace isoshard::parity
