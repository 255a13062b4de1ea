// record CASES FOLDER: writes every case, with the results of FOLDER's portable library, to CASES.
#include <cstdio>

#include "cases/suite.h"

int main(int count, char** arguments) {
  using namespace jaxops;
  Require(count == 3, "usage: record CASES FOLDER");
  test::Suite suite(OpenIsa(arguments[2], "portable"));
  for (const auto add : {test::AddElementwiseCases, test::AddWeightCases, test::AddAttentionCases,
                         test::AddSelectionCases, test::AddMambaCases}) {
    add(suite);
  }
  test::Save(suite.cases(), arguments[1]);
  std::printf("recorded %zu cases\n", suite.cases().size());
}
