import js from "@eslint/js";

export default [
  js.configs.recommended,
  {
    files: ["*.js"],
    languageOptions: { sourceType: "script" },
    // The files are joined into one script, and tsc checks the names that they share.
    rules: { "no-undef": "off", "no-unused-vars": ["error", { vars: "local" }], eqeqeq: "error" },
  },
];
