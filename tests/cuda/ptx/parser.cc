#include "ptx/parser.h"

#include <algorithm>
#include <map>
#include <set>

#include "ptx/operations.h"

namespace ptx {
namespace {

using Words = std::vector<std::string>;
constexpr auto kNowhere = std::string_view::npos;

Words Split(std::string_view text, std::string_view separators) {
  Words words;
  for (size_t start = 0; (start = text.find_first_not_of(separators, start)) != kNowhere;) {
    start += words.emplace_back(text.substr(start, text.find_first_of(separators, start) - start))
                 .size();
  }
  return words;
}

const Operation& OperationOf(const std::string& opcode) {
  static const Operations operations = [] {
    Operations all = {{"bra", {.flow = Flow::kBranch}},
                      {"bra.uni", {.flow = Flow::kBranch}},
                      {"ret", {.flow = Flow::kExit}}};
    for (auto add : {AddIntegers, AddFloats, AddTransfers, AddCollectives, AddTensorCores})
      add(all);
    return all;
  }();
  const auto found = operations.find(opcode);
  if (found == operations.end()) throw Fault("an unknown instruction: " + opcode);
  return found->second;
}

class Parser {
 public:
  explicit Parser(std::string_view entry) : entry_(entry) {}

  Program Parse() && {
    const size_t body = entry_.find("\n{");
    for (const std::string& line : Split(entry_.substr(0, body), "\n")) ReadDirective(line);
    for (const std::string& line : Split(entry_.substr(body), "\n")) {
      ReadLine(std::string_view(line).substr(0, line.find("//")));
    }
    for (const auto& [index, label] : branches_) program_.code[index].offset = labels_.at(label);
    RequireWholeClusterBarriers();
    return std::move(program_);
  }

 private:
  void ReadLine(std::string_view line) {
    for (std::string_view statement : Split(line, ";")) {
      // Braces around statements only limit the scope of names.
      statement.remove_prefix(std::min(statement.find_first_not_of(" \t{}"), statement.size()));
      if (statement.empty()) continue;
      if (statement.ends_with(':')) {
        labels_[std::string(statement.substr(0, statement.size() - 1))] = program_.code.size();
      } else if (statement.starts_with('.')) {
        ReadDirective(statement);
      } else {
        ReadInstruction(statement);
      }
    }
  }

  void ReadDirective(std::string_view text) {
    static const std::set<std::string> kIgnored = {".visible", ".entry", ".minnctapersm",
                                                   ".pragma"};
    const Words words = Split(text, " \t,;()");
    if (words.empty() || kIgnored.contains(words[0])) return;
    if (words[0] == ".maxntid") {
      program_.max_threads = std::stoi(words[1]);
    } else if (words[0] == ".reg") {
      register_families_.insert(words.back().substr(0, words.back().find('<')));
    } else if (words[0] == ".param" || words[0] == ".shared" || words[0] == ".extern") {
      DeclareVariable(words);
    } else {
      throw Fault("an unknown directive: " + std::string(text));
    }
  }

  // [.extern] .space [.align N] .type name[[count]]
  void DeclareVariable(const Words& words) {
    const Words name_and_count = Split(words.back(), "[]");
    const std::string& name = name_and_count[0];
    if (words[0] != ".param" && entry_.find(name) == entry_.rfind(name)) return;  // Another's.
    const int element = std::stoi(words[words.size() - 2].substr(2)) / 8;
    const int bytes = element * (name_and_count.size() > 1 ? std::stoi(name_and_count[1]) : 1);
    const auto align = std::ranges::find(words, ".align");
    const int alignment = align == words.end() ? element : std::stoi(align[1]);
    uint64_t address;
    if (words[0] == ".param") {
      address = (parameters_end_ + alignment - 1) / alignment * alignment;
      parameters_end_ = address + bytes;
      program_.parameters.push_back({address, bytes});
    } else if (words[0] == ".shared") {
      address = SharedAddress(++shared_slots_, alignment);
      program_.shared.push_back({address, bytes});
    } else {
      if (!program_.dynamic_shared) program_.dynamic_shared = SharedAddress(++shared_slots_, 16);
      address = program_.dynamic_shared;
    }
    if (shared_slots_ >= kSharedSlots) throw Fault("too many shared variables");
    operands_[name] = Constant(address);
  }

  void ReadInstruction(std::string_view text) {
    Words words = Split(text, " \t,|{}[]");
    Instruction instruction;
    if (words[0].starts_with('@')) {
      instruction.guard_negated = words[0][1] == '!';
      instruction.guard = Operand(words[0].substr(1 + instruction.guard_negated));
      words.erase(words.begin());
    }
    if (words[0].starts_with("mov") && text.find('{') != kNowhere) {
      words[0] += words.size() != 4 ? " of four" : text.ends_with('}') ? " pack" : " unpack";
    }
    if (words[0] == "bar.sync" && words.size() > 2) words[0] += " of part of a block";
    static_cast<Operation&>(instruction) = OperationOf(words[0]);
    if (instruction.flow == Flow::kBranch) {
      branches_[program_.code.size()] = words.at(1);
      words.pop_back();
    }
    for (size_t i = 1; i < words.size(); ++i) {
      const size_t plus = words[i].find('+');
      if (plus != kNowhere) instruction.offset = std::stoll(words[i].substr(plus + 1));
      instruction.operands.at(i - 1) = Operand(words[i].substr(0, plus));
    }
    program_.code.push_back(instruction);
    program_.statements.emplace_back(text);
  }

  int Operand(const std::string& word) {
    if (const auto known = operands_.find(word); known != operands_.end()) return known->second;
    return operands_[word] = NewOperand(word);
  }

  int NewOperand(const std::string& word) {
    if (word.starts_with("0f") || word.starts_with("0d")) {
      return Constant(std::stoull(word.substr(2), nullptr, 16));
    }
    if (std::isdigit(word[0]) || word[0] == '-') return Constant(std::stoull(word, nullptr, 0));
    if (register_families_.contains(word.substr(0, word.find_last_not_of("0123456789") + 1))) {
      return program_.registers++;
    }
    throw Fault("an unknown name: " + word);
  }

  int Constant(uint64_t value) {
    program_.constants.emplace_back().fill(value);
    return ~int(program_.constants.size() - 1);
  }

  // The interpreter treats the two halves as one barrier.
  void RequireWholeClusterBarriers() const {
    bool arrived = false;
    for (const std::string& statement : program_.statements) {
      if (arrived != (statement == "barrier.cluster.wait")) {
        throw Fault("an unknown form: a cluster's wait must follow its arrival at once");
      }
      arrived = statement == "barrier.cluster.arrive";
    }
  }

  std::string_view entry_;
  Program program_;
  std::unordered_map<std::string, int> operands_ = {
      {"%tid.x", kThread},    {"%ntid.x", kThreads},       {"%ctaid.x", kBlock},
      {"%nctaid.x", kBlocks}, {"%cluster_ctarank", kRank}, {"%cluster_nctarank", kRanks}};
  std::set<std::string> register_families_;
  std::map<std::string, int> labels_;
  std::map<int, std::string> branches_;
  uint64_t parameters_end_ = GlobalAddress(kParameterSlot);
  int shared_slots_ = 0;
};

}  // namespace

std::string EntryOf(std::string_view module, std::string_view name) {
  std::string text;
  for (const std::string& line : Split(module.substr(0, module.find(".entry ")), "\n")) {
    if (line.starts_with(".shared") || line.starts_with(".extern .shared")) text += line + "\n";
  }
  const size_t start = module.find(".entry " + std::string(name) + "(");
  const size_t end = module.rfind('}', module.find(".entry ", start + 1));
  return text.append(module.substr(start, end + 1 - start));
}

int TargetOf(std::string_view module) {
  constexpr std::string_view kDirective = ".target sm_";
  return std::stoi(std::string(module.substr(module.find(kDirective) + kDirective.size(), 4)));
}

Program Parse(std::string_view entry) { return Parser(entry).Parse(); }

}  // namespace ptx
