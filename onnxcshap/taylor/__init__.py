"""The Taylor attribution framework: first-order terms, independent terms and interactions."""
