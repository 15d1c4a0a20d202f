"""Checks that the C++ and Python services answer the same requests alike."""

import subprocess
import unittest

REQUESTS = "1500 40 10  900 70 2\n1 2\n\n"
ANSWERS = [
    "1 0.818",
    "error: give three numbers for each flat",
    "error: forward: dim 'flats' must be from 1 to 256, but input 'features' makes it 0",
]


class ServiceTest(unittest.TestCase):
    def test_both_services_give_the_same_answers(self) -> None:
        for service in ("./cc_service", "./py_service"):
            answers = subprocess.check_output(service, input=REQUESTS, text=True)
            self.assertEqual(answers.splitlines(), ANSWERS)


if __name__ == "__main__":
    unittest.main()
