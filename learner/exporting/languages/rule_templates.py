"""The code around a short rule function, in each language. `CodeGenerator.render_template` explains the syntax.

Each language has three parts: `decide` and `Agent`, the helpers that they call, and the self-test. The line `$RULES` is
replaced by the rules. `CHOICES` and `DEFAULTS` are parallel to `OUTPUT_NAMES`.
"""

from typing import NamedTuple


class RuleTemplates(NamedTuple):
    entry_points: str
    helpers: str
    self_test: str


PYTHON_TEMPLATES = RuleTemplates(
    entry_points='''
def decide(inputs«has_choices:, allowed=None»):
$RULES
«has_step:

class Agent:
    """The state of one agent in one episode. Call `decide` on each of the agent's turns."""

    def __init__(self):
        self.previous = dict(zip(OUTPUT_NAMES, DEFAULTS))«has_interval:
        self.countdown = 0»

    def decide(self, inputs«has_choices:, allowed=None»):«has_interval:
        self.countdown -= 1
        if self.countdown > 0«has_choices: and all(is_allowed(allowed, x, self.previous[x]) for x in MASKED_NAMES)»:
            return {name: self.previous[name] for name in OUTPUT_NAMES}
        self.countdown = $DECIDE_EVERY»«has_lags:
        inputs = dict(inputs)
        for name in LAGGED_INPUT_NAMES:
            source = name[len("previous_"):]
            inputs[name] = read_input(self.previous if source in self.previous else inputs, source)»
        outputs = decide(inputs«has_choices:, allowed»)
        self.previous = {**inputs, **outputs}
        return outputs
»''',
    helpers="""
def read_input(inputs, name):
    return «is_float32:to_float32(»float("nan" if inputs[name] is None else inputs[name])«is_float32:)»
«has_choices:

def is_allowed(allowed, name, value):«has_declared_choices:
    index = OUTPUT_NAMES.index(name)
    if name in (allowed or {}) and CHOICES[index] and not any(x in allowed[name] for x in CHOICES[index]):
        return value == DEFAULTS[index]»
    return name not in (allowed or {}) or value in allowed[name]
»«has_declared_choices:

def select_choice(allowed, name, value):
    choices = [x for x in CHOICES[OUTPUT_NAMES.index(name)] if is_allowed(allowed, name, x)]
    return min(choices, key=lambda x: abs(x - value))
»«has_inferred_choices:

def require_allowed(allowed, name, value):
    if not is_allowed(allowed, name, value):
        raise ValueError("$MASK_ERROR")
    return value
»""",
    self_test="""
def self_test():
    numbers, mismatch_count = iter(TEST_VECTORS), 0
    for row in range($VECTOR_COUNT):
        inputs = {name: next(numbers) for name in INPUT_NAMES}«has_declared_choices:
        allowed = {name: [x for x in xs if next(numbers)] for name, xs in zip(OUTPUT_NAMES, CHOICES) if xs}»«has_step:
        agent = agent if row % $TURN_COUNT else Agent()«has_interval:
        agent.countdown = 0»»
        outputs = «has_step:agent.»decide(inputs«has_declared_choices:, allowed»)
        for index, (actual, expected) in enumerate(zip(outputs.values(), numbers)):
            if «is_float32:to_float32(»actual«is_float32:)» != «is_float32:to_float32(»expected«is_float32:)»:
                print(f"vector {row}, output {index}: expected {expected}, got {actual}")
                mismatch_count += 1
    return mismatch_count
""",
)

JAVASCRIPT_TEMPLATES = RuleTemplates(
    entry_points="""
function decide(inputs«has_choices:, allowed») {
$RULES
}
«has_step:
// The state of one agent in one episode. Call `decide` on each of the agent's turns.
class Agent {
    previous = Object.fromEntries(OUTPUT_NAMES.map((name, i) => [name, DEFAULTS[i]]));«has_interval:
    countdown = 0;»

    decide(inputs«has_choices:, allowed») {«has_interval:
        if (--this.countdown > 0«has_choices: && MASKED_NAMES.every((x) => isAllowed(allowed, x, this.previous[x]))») {
            return Object.fromEntries(OUTPUT_NAMES.map((name) => [name, this.previous[name]]));
        }
        this.countdown = $DECIDE_EVERY;»«has_lags:
        const values = Object.create(null);
        for (const name of INPUT_NAMES) values[name] = inputs[name];
        for (const name of LAGGED_INPUT_NAMES) {
            const source = name.slice("previous_".length);
            values[name] = readInput(Object.hasOwn(this.previous, source) ? this.previous : values, source);
        }»
        const outputs = decide(«has_lags:values»«has_no_lags:inputs»«has_choices:, allowed»);
        this.previous = { «has_lags:...values, »...outputs };
        return outputs;
    }
}
»""",
    helpers="""
function readInput(inputs, name) {
    const value = inputs[name] === null ? NaN : inputs[name];
    if (typeof value === "number" || typeof value === "boolean") return «is_float32:toFloat32(»+value«is_float32:)»;
    throw new TypeError(`the input ${name} must be a number, got ${typeof value}`);
}
«has_choices:
function isAllowed(allowed, name, value) {
    if (!allowed || !Object.hasOwn(allowed, name)) return true;
    const values = Array.from(allowed[name], Number);«has_declared_choices:
    const index = OUTPUT_NAMES.indexOf(name);
    if (CHOICES[index].length && !CHOICES[index].some((x) => values.includes(x))) return value === DEFAULTS[index];»
    return values.includes(value);
}
»«has_declared_choices:
function selectChoice(allowed, name, value) {
    const choices = CHOICES[OUTPUT_NAMES.indexOf(name)].filter((x) => isAllowed(allowed, name, x));
    return choices.reduce((best, x) => (Math.abs(x - value) < Math.abs(best - value) ? x : best));
}
»«has_inferred_choices:
function requireAllowed(allowed, name, value) {
    if (isAllowed(allowed, name, value)) return value;
    throw new RangeError("$MASK_ERROR");
}
»""",
    self_test="""
function selfTest() {
    let offset = 0, mismatchCount = 0«has_step:, agent»;
    const readNumber = () => TEST_VECTORS[offset++];
    for (let row = 0; row < $VECTOR_COUNT; row++) {
        const inputs = Object.fromEntries(INPUT_NAMES.map((name) => [name, readNumber()]));«has_declared_choices:
        const masks = CHOICES.flatMap((xs, i) => (xs.length ? [[OUTPUT_NAMES[i], xs.filter(readNumber)]] : []));\
»«has_step:
        if (row % $TURN_COUNT === 0) agent = new Agent();«has_interval:
        agent.countdown = 0;»»
        const outputs = «has_step:agent.»decide(inputs«has_declared_choices:, Object.fromEntries(masks)»);
        OUTPUT_NAMES.forEach((name, i) => {
            const actual = outputs[name], expected = readNumber();
            if («is_float32:toFloat32(»actual«is_float32:)» === «is_float32:toFloat32(»expected«is_float32:)») return;
            console.log(`vector ${row}, output ${i}: expected ${expected}, got ${actual}`);
            mismatchCount++;
        });
    }
    return mismatchCount;
}
""",
)

JAVA_TEMPLATES = RuleTemplates(
    entry_points="""
public static Map<String, Double> decide(Map<String, ? extends Number> inputs\
«has_choices:, Map<String, double[]> allowed») {
$RULES
}
«has_choices:
public static Map<String, Double> decide(Map<String, ? extends Number> inputs) { return decide(inputs, null); }
»«has_step:
// The state of one agent in one episode. Call `decide` on each of the agent's turns.
public static final class Agent {
    private final Map<String, Double> previous = toOutputs(DEFAULTS);«has_interval:
    private int countdown = 0;»
«has_choices:
    public Map<String, Double> decide(Map<String, ? extends Number> inputs) { return decide(inputs, null); }
»
    public Map<String, Double> decide(Map<String, ? extends Number> inputs\
«has_choices:, Map<String, double[]> allowed») {«has_interval:
        if (--countdown > 0«has_choices:
                && Arrays.stream(MASKED_NAMES).allMatch(x -> isAllowed(allowed, x, previous.get(x)))») {
            return toOutputs(Arrays.stream(OUTPUT_NAMES).mapToDouble(previous::get).toArray());
        }
        countdown = $DECIDE_EVERY;»«has_lags:
        Map<String, Number> values = new LinkedHashMap<>(inputs);
        for (String name : LAGGED_INPUT_NAMES) {
            String source = name.substring("previous_".length());
            values.put(name, previous.containsKey(source) ? previous.get(source) : readInput(values, source));
        }
        values.keySet().forEach(name -> previous.put(name, readInput(values, name)));»
        Map<String, Double> outputs = applyRules(«has_lags:values»«has_no_lags:inputs»«has_choices:, allowed»);
        previous.putAll(outputs);
        return outputs;
    }
}

// Within Agent, its own `decide` hides the static one.
private static Map<String, Double> applyRules(Map<String, ? extends Number> inputs\
«has_choices:, Map<String, double[]> allowed») {
    return decide(inputs«has_choices:, allowed»);
}
»""",
    helpers="""
private static double readInput(Map<String, ? extends Number> inputs, String name) {
    if (!inputs.containsKey(name)) throw new IllegalArgumentException("the input " + name + " is missing");
    return inputs.get(name) == null ? Double.NaN : inputs.get(name).$REALValue();
}

private static Map<String, Double> toOutputs(double... values) {
    Map<String, Double> outputs = new LinkedHashMap<>();
    for (int i = 0; i < values.length; i++) outputs.put(OUTPUT_NAMES[i], «is_float32:(double)(float)»values[i]);
    return outputs;
}
«has_choices:
private static boolean contains(double[] values, double value) {
    return Arrays.stream(values).anyMatch(x -> «is_float32:(float)»x == «is_float32:(float)»value);
}

private static boolean isAllowed(Map<String, double[]> allowed, String name, double value) {
    if (allowed == null || allowed.get(name) == null) return true;«has_declared_choices:
    int index = Arrays.asList(OUTPUT_NAMES).indexOf(name);
    if (CHOICES[index].length > 0 && Arrays.stream(CHOICES[index]).noneMatch(x -> contains(allowed.get(name), x))) {
        return «is_float32:(float)»value == «is_float32:(float)»DEFAULTS[index];
    }»
    return contains(allowed.get(name), value);
}
»«has_declared_choices:
private static double selectChoice(Map<String, double[]> allowed, String name, double value) {
    return Arrays.stream(CHOICES[Arrays.asList(OUTPUT_NAMES).indexOf(name)])
            .filter(x -> isAllowed(allowed, name, x))
            .reduce((best, x) -> Math.abs(x - value) < Math.abs(best - value) ? x : best).getAsDouble();
}
»«has_inferred_choices:
private static double requireAllowed(Map<String, double[]> allowed, String name, double value) {
    if (isAllowed(allowed, name, value)) return value;
    throw new IllegalArgumentException("$MASK_ERROR");
}
»""",
    self_test="""
private static int selfTest() {
    java.util.PrimitiveIterator.OfDouble numbers = Arrays.stream(TEST_VECTORS).iterator();
    int mismatchCount = 0;«has_step:
    Agent agent = null;»
    for (int row = 0; row < $VECTOR_COUNT; row++) {
        Map<String, Double> inputs = new LinkedHashMap<>();
        for (String name : INPUT_NAMES) inputs.put(name, numbers.next());«has_declared_choices:
        Map<String, double[]> allowed = new LinkedHashMap<>();
        for (int i = 0; i < CHOICES.length; i++) {
            double[] choices = Arrays.stream(CHOICES[i]).filter(x -> numbers.nextDouble() != 0).toArray();
            if (CHOICES[i].length > 0) allowed.put(OUTPUT_NAMES[i], choices);
        }»«has_step:
        if (row % $TURN_COUNT == 0) agent = new Agent();«has_interval:
        agent.countdown = 0;»»
        Map<String, Double> outputs = «has_step:agent.»decide(inputs«has_declared_choices:, allowed»);
        for (int i = 0; i < OUTPUT_NAMES.length; i++) {
            double actual = outputs.get(OUTPUT_NAMES[i]), expected = «is_float32:(float)»numbers.nextDouble();
            if (actual == expected) continue;
            System.out.println("vector " + row + ", output " + i + ": expected " + expected + ", got " + actual);
            mismatchCount++;
        }
    }
    return mismatchCount;
}
""",
)
