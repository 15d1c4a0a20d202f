// The program behind cc_artifact_test. Its one argument is the rule's settings, as JSON.

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "torch_artifacts/arguments.h"
#include "torch_artifacts/artifact.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/testing/cases.h"
#include "torch_artifacts/testing/compare.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts::testing {
namespace {

using nlohmann::json;

std::optional<double> for_output(const json& setting, const std::string& name) {
  if (setting.is_number()) return setting.get<double>();
  if (setting.contains(name)) return setting.at(name).get<double>();
  return std::nullopt;
}

void check_output_names(const json& tolerances, const Signature& signature) {
  std::set<std::string> outputs;
  for (const MethodSignature& method : signature.methods) {
    for (const TensorSpec& spec : method.outputs) outputs.insert(spec.name);
  }
  for (const json& setting : tolerances) {
    if (!setting.is_object()) continue;
    for (const auto& entry : setting.items()) {
      if (!outputs.count(entry.key())) {
        throw std::invalid_argument(concat("a tolerance names the output '", entry.key(),
                                           "', but the outputs are ", join(outputs)));
      }
    }
  }
}

// Runs the case, and returns a line for each wrong output.
std::string replay(const Case& test_case, const Artifact& artifact, const json& tolerances) {
  artifact.reset();
  std::string failures;
  int number = 0;
  for (const Call& call : test_case.calls) {
    ++number;
    const Method method = artifact.method(call.method);
    std::vector<std::string> names;
    for (const Expected& expected : call.outputs) names.push_back(expected.name);
    if (const auto has = names_of(method.signature().outputs); names != has) {
      throw std::invalid_argument(
          concat("it has the outputs (", join(names), "), but the artifact (", join(has), ")"));
    }
    std::map<std::string, Tensor> inputs = call.inputs;
    for (auto& [name, input] : inputs) input = input.to(artifact.device());
    const std::map<std::string, Tensor> outputs = method.call_named(inputs);
    for (size_t index = 0; index < call.outputs.size(); ++index) {
      const Expected& expected = call.outputs[index];
      const Tolerance tolerance{
          artifact.manifest().precision, for_output(tolerances.at("rtol"), expected.name),
          for_output(tolerances.at("atol"), expected.name),
          for_output(tolerances.at("min_cosine"), expected.name), artifact.manifest().quantize};
      const Tensor actual = outputs.at(expected.name).to(kCpu);
      // A variant may return fewer axes, as after a squeeze.
      const Layout layout = actual.shape().size() < 4 ? Layout::kContiguous
                                                      : method.signature().outputs.at(index).layout;
      std::optional<std::string> problem = mismatch(actual, expected, tolerance);
      if (!problem && actual.numel() && actual.in_layout(layout).raw_data() != actual.raw_data()) {
        problem = layout == Layout::kContiguous ? "layout is not contiguous"
                                                : "layout is not channels_last";
      }
      if (problem) {
        failures += concat("case '", test_case.name, "', call ", number, " (", call.method,
                           "), output '", expected.name, "': ", *problem, "\n");
      }
    }
  }
  return failures;
}

std::string described(const std::exception& error) {
  if (dynamic_cast<const InputError*>(&error)) return concat("InputError: ", error.what());
  if (dynamic_cast<const LoadError*>(&error)) return concat("LoadError: ", error.what());
  return error.what();
}

// Loads the artifact once for each of its CPU levels that this machine can run.
std::vector<Artifact> load_every_level(const std::string& path) {
  std::vector<Artifact> levels = {load(path)};
  LoadOptions options;
  options.mmap = true;  // The others then do not each hold a copy of the weights.
  for (const std::string& cpu : runnable_cpus(levels[0].manifest().target)) {
    options.cpu = cpu;
    if (cpu != levels[0].cpu_level()) levels.push_back(load(path, options));
  }
  return levels;
}

bool run(const json& settings) {
  const std::vector<Artifact> levels = load_every_level(settings.at("manifest"));
  CaseFile file = CaseFile::read(settings.at("cases").get<std::string>());
  check_output_names(settings.at("tolerances"), levels[0].manifest().signature);

  if (file.cases.empty() && file.problems.empty()) file.problems.push_back("there are no cases");
  for (const std::string& problem : file.problems) std::cout << "FAILED " << problem << "\n";
  size_t passed = 0, failed = file.problems.size();
  bool references_differ = failed > 0;
  for (const Case& test_case : file.cases) {
    std::string failures;
    for (const Artifact& artifact : levels) {
      std::string own;
      try {
        own = replay(test_case, artifact, settings.at("tolerances"));
      } catch (const std::exception& error) {
        own = concat("case '", test_case.name, "': ", described(error), "\n");
      }
      const bool names_level = levels.size() > 1 && !own.empty();
      failures +=
          names_level ? concat("With the code for ", artifact.cpu_level(), ":\n", own) : own;
    }
    std::cout << (failures.empty() ? "PASSED " : "FAILED ") << test_case.name << "\n" << failures;
    ++(failures.empty() ? passed : failed);
    if (failures.empty()) continue;
    references_differ = references_differ || test_case.stored;
    if (!test_case.stored) std::cout << "The artifact disagrees with this build's eager model.\n";
  }
  for (const auto& [name, reason] : file.skipped) {
    std::cout << "SKIPPED " << name << ": " << reason << "\n";
  }
  if (references_differ) {
    std::cout << "If the model or its weights changed on purpose, write the references again:\n  "
              << settings.at("update_command").get<std::string>() << "\n";
  }
  std::cout << passed << " passed, " << failed << " failed, " << file.skipped.size()
            << " skipped\n";
  return failed == 0;
}

}  // namespace
}  // namespace torch_artifacts::testing

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::invalid_argument("usage: runner SETTINGS.json");
    return torch_artifacts::testing::run(nlohmann::json::parse(std::ifstream(argv[1]))) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cout << "FAILED " << torch_artifacts::testing::described(error) << "\n";
    return 1;
  }
}
