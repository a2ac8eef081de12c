//! What CloudFormation makes of a template and its parameters: conditions decided, and references filled in.

use offramp_tests::{
    sim::{ACCOUNT, CLUSTER, REGION, STACK, VPC},
    template::{FUNCTIONS, TEMPLATE, logical_id},
};
use serde_json::{Map, Value, json};

pub(super) struct Deployed {
    template: Value,
    parameters: Map<String, Value>,
    pub resources: Map<String, Value>,
    pub outputs: Map<String, Value>,
}

pub(super) struct Schedule {
    pub function: &'static str,
    pub every_seconds: u32,
    /// EventBridge's settings for the delivery.
    pub target: Value,
    /// Lambda's settings for the function or alias that it invokes.
    pub invoke_config: Value,
}

impl Deployed {
    /// Today's template, for the simulated VPC and cluster.
    pub(super) fn with(parameters: &[(&str, &str)]) -> Self {
        Self::of(&TEMPLATE, parameters)
    }

    pub(super) fn of(template: &Value, given: &[(&str, &str)]) -> Self {
        let section = |name: &str| template[name].as_object().unwrap();
        let mut parameters = Map::from_iter(
            section("Parameters").iter().map(|(name, it)| (name.clone(), it["Default"].clone())),
        );
        for (name, value) in [("VpcId", VPC), ("ClusterName", CLUSTER)].iter().chain(given) {
            *parameters.get_mut(*name).unwrap_or_else(|| panic!("no parameter {name}")) = json!(value);
        }
        let stack =
            Self { template: template.clone(), parameters, resources: Map::new(), outputs: Map::new() };
        let made = |name, pointer| {
            let made = section(name).iter().filter(|(_, it)| stack.makes(it));
            made.map(|(id, it)| (id.clone(), stack.resolve(it.pointer(pointer).unwrap()))).collect()
        };
        Self { resources: made("Resources", ""), outputs: made("Outputs", "/Value"), ..stack }
    }

    /// What CloudFormation would refuse in its parameters.
    pub(super) fn refusals(&self) -> Vec<String> {
        let mut refusals = Vec::new();
        for (name, value) in &self.parameters {
            let parameter = &self.template["Parameters"][name];
            let matches =
                |pattern| regex_lite::Regex::new(pattern).unwrap().is_match(value.as_str().unwrap());
            if !parameter["AllowedPattern"].as_str().is_none_or(matches)
                || !parameter["AllowedValues"].as_array().is_none_or(|allowed| allowed.contains(value))
            {
                refusals.push(name.clone());
            }
        }
        for (name, rule) in self.template["Rules"].as_object().unwrap() {
            let fails = |assertion: &Value| self.resolve(&assertion["Assert"]) != true;
            if self.resolve(&rule["RuleCondition"]) == true
                && rule["Assertions"].as_array().unwrap().iter().any(fails)
            {
                refusals.push(name.clone());
            }
        }
        refusals
    }

    pub(super) fn properties(&self, id: &str) -> &Value {
        &self.resources[id]["Properties"]
    }

    pub(super) fn of_type(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.resources.values().filter(move |it| it["Type"] == kind).map(|it| &it["Properties"])
    }

    pub(super) fn schedules(&self) -> impl Iterator<Item = Schedule> {
        FUNCTIONS.into_iter().map(|function| {
            let id = |kind| logical_id(function, kind);
            let own = self.properties(&id("Function"));
            let (rate, target, invoke_config) = match own.pointer("/Events/Schedule/Properties") {
                Some(rule) => (&rule["Schedule"], rule, &own["EventInvokeConfig"]),
                None => {
                    let [rule, alias, config] = ["FunctionSchedule", "ScheduleAlias", "ScheduleInvokeConfig"]
                        .map(|it| self.properties(&id(it)));
                    assert_eq!(rule["Targets"][0]["Arn"], self.reference(&id("ScheduleAlias")));
                    assert_eq!([&alias["FunctionName"], &config["FunctionName"]], [&own["FunctionName"]; 2]);
                    assert_eq!(config["Qualifier"], alias["Name"]);
                    (&rule["ScheduleExpression"], &rule["Targets"][0], config)
                }
            };
            let minutes = rate.as_str().unwrap().split(['(', ' ']).nth(1).unwrap().parse::<u32>().unwrap();
            Schedule {
                function,
                every_seconds: minutes * 60,
                target: target.clone(),
                invoke_config: invoke_config.clone(),
            }
        })
    }

    pub(super) fn arn(&self, id: &str) -> String {
        match self.resource(id)["Type"].as_str().unwrap().split("::").nth(1).unwrap().to_lowercase().as_str()
        {
            "dynamodb" => format!("arn:aws:dynamodb:{REGION}:{ACCOUNT}:table/{STACK}"),
            "iam" => format!("arn:aws:iam::{ACCOUNT}:role/{id}"),
            service => format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{id}"),
        }
    }

    fn resource(&self, id: &str) -> &Value {
        let resource = &self.template["Resources"][id];
        assert!(resource.is_object() && self.makes(resource), "{id} is referred to, but not made");
        resource
    }

    fn makes(&self, it: &Value) -> bool {
        it.get("Condition").is_none_or(|name| self.holds(name))
    }

    fn holds(&self, condition: &Value) -> bool {
        self.resolve(&self.template["Conditions"][condition.as_str().unwrap()]).as_bool().unwrap()
    }

    fn reference(&self, name: &str) -> Value {
        match (name, name.split_once('.')) {
            ("AWS::NoValue", _) => Value::Null,
            ("AWS::Partition", _) => json!("aws"),
            ("AWS::Region", _) => json!(REGION),
            ("AWS::AccountId", _) => json!(ACCOUNT),
            ("AWS::StackName", _) => json!(STACK),
            (_, Some((id, "Arn"))) => json!(self.arn(id)),
            (_, Some((id, attribute))) => json!(format!("{}/{attribute}", self.arn(id))),
            _ => self.parameters.get(name).cloned().unwrap_or_else(|| {
                let resource = self.resource(name);
                match resource["Type"].as_str().unwrap() {
                    "AWS::Serverless::Function" => self.resolve(&resource["Properties"]["FunctionName"]),
                    "AWS::DynamoDB::Table" => self.resolve(&resource["Properties"]["TableName"]),
                    _ => json!(name),
                }
            }),
        }
    }

    /// `Null` stands for `AWS::NoValue`, which drops out of a list or a map.
    fn resolve(&self, value: &Value) -> Value {
        match value {
            Value::Array(items) => {
                items.iter().map(|it| self.resolve(it)).filter(|it| !it.is_null()).collect()
            }
            Value::Object(fields) => {
                match fields.iter().find(|(key, _)| key.starts_with('!') || key.starts_with("Fn::")) {
                    Some((function, argument)) => self.call(function, argument),
                    None => (fields.iter().map(|(key, it)| (key.clone(), self.resolve(it))))
                        .filter(|(_, it)| !it.is_null())
                        .collect(),
                }
            }
            plain => plain.clone(),
        }
    }

    fn call(&self, function: &str, argument: &Value) -> Value {
        let nth = |index: usize| self.resolve(&argument[index]);
        let text = |value: Value| value.as_str().unwrap().to_owned();
        match function {
            "!Ref" | "!GetAtt" => self.reference(argument.as_str().unwrap()),
            "!If" => nth(if self.holds(&argument[0]) { 1 } else { 2 }),
            "!Condition" => json!(self.holds(argument)),
            "!Equals" => json!(nth(0) == nth(1)),
            "!Not" | "Fn::Not" => json!(nth(0) == false),
            "Fn::Contains" => json!(nth(0).as_array().unwrap().contains(&nth(1))),
            "!And" => json!(self.resolve(argument).as_array().unwrap().iter().all(|it| it == true)),
            "!Or" => json!(self.resolve(argument).as_array().unwrap().iter().any(|it| it == true)),
            "!Split" => text(nth(1)).split(&text(nth(0))).collect(),
            "!Sub" => {
                let (pattern, own) = (argument.get(0).unwrap_or(argument), nth(1));
                let variable = regex_lite::Regex::new(r"\$\{(.*?)\}").unwrap();
                json!(variable.replace_all(pattern.as_str().unwrap(), |found: &regex_lite::Captures| {
                    text(own.get(&found[1]).cloned().unwrap_or_else(|| self.reference(&found[1])))
                }))
            }
            _ => panic!("{function} is not modelled"),
        }
    }
}
