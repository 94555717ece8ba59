//! From a builder to a provider.

use std::sync::Arc;

use http::HeaderName;

use super::{ProviderBuilder, ProviderError};
use crate::provider::{Description, Part, Place, Provider, Scheme, Source};

impl ProviderBuilder {
    /// Checks the description.
    ///
    /// # Errors
    ///
    /// If it has no signature, does not say what identifies events, names a malformed header or
    /// pointer, or leaves the body or its timestamp unsigned.
    pub fn build(self) -> Result<Provider, ProviderError> {
        let mut description = self.description.clone();
        let variants = self.variants.iter().map(|change| change(self.clone()));
        for variant in [self.clone()].into_iter().chain(variants) {
            let scheme = variant.scheme().map_err(ProviderError::Invalid)?;
            let reads_query = variant.places().any(|place| matches!(place, Place::Query(_)));
            description.needs_url |= scheme.signs_url() || reads_query;

            let signed = scheme.message.iter().filter_map(|part| match part {
                Part::Header(source) => Some(source),
                _ => None,
            });
            let named =
                [&self.description.id, &self.description.event_type].into_iter().chain(signed);
            for name in named
                .chain(scheme.timestamp.iter().map(|(source, _)| source))
                .flat_map(Source::headers)
            {
                if !scheme
                    .signature
                    .headers()
                    .chain(&description.kept_headers)
                    .any(|other| other == name)
                {
                    description.kept_headers.push(name.clone());
                }
            }
            description.schemes.extend(description.verifier.is_none().then_some(scheme));
        }
        description.recipe = Some(Arc::new(self));
        Ok(Provider(Arc::new(description)))
    }

    fn scheme(&self) -> Result<Scheme, String> {
        let message = self.parse_template()?;
        match self.problem.clone().or_else(|| self.source_problem()) {
            Some(problem) => Err(problem),
            None => Ok(Scheme { message, ..self.scheme.clone() }),
        }
    }

    fn parse_template(&self) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        let mut rest = self.template.as_str();
        while let Some((text, after)) = rest.split_once('{') {
            let (name, after) = after.split_once('}').ok_or("`signs` has an unclosed `{`")?;
            parts.push(Part::Text(text.to_owned()));
            parts.push(match name {
                "body" => Part::Body,
                "method" => Part::Method,
                "url" => Part::Url,
                "timestamp" if self.scheme.timestamp.is_some() => Part::Timestamp,
                "id" if !self.description.id.places.is_empty() => {
                    Part::Id(self.description.id.clone())
                }
                "timestamp" | "id" => return Err(format!("`{{{name}}}` needs `.{name}(…)`")),
                _ => match (
                    name.strip_prefix("header:"),
                    self.compute.filter(|_| name == "computed"),
                ) {
                    (Some(name), _) if HeaderName::try_from(name.trim()).is_ok() => {
                        Part::Header(Source::header(name))
                    }
                    (_, Some(compute)) => Part::Computed(compute),
                    _ => return Err(format!("`signs` has the unknown placeholder `{{{name}}}`")),
                },
            });
            rest = after;
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));

        let outside_body = |source: &Source| {
            source.places.iter().any(|place| matches!(place, Place::Header(_) | Place::Query(_)))
        };
        if !self.may_skip_body
            && !parts.iter().any(|part| matches!(part, Part::Body | Part::Computed(_)))
        {
            Err("`signs` must include `{body}`".to_owned())
        } else if self.scheme.timestamp.as_ref().is_some_and(|(source, _)| outside_body(source))
            && !self.template.contains("{timestamp}")
        {
            Err("an unsigned timestamp protects nothing: `signs` lacks `{timestamp}`".to_owned())
        } else {
            Ok(parts)
        }
    }

    fn source_problem(&self) -> Option<String> {
        let is_in_item = |place: &Place| matches!(place, Place::Json(_) | Place::Computed(_));
        if self.scheme.signature.places.is_empty() && self.description.verifier.is_none() {
            return Some("call `.signature(…)`, `.token(…)` or `.verifier(…)`".to_owned());
        }
        let Description { id, batch, hash_identifies, .. } = &self.description;
        if let Some(problem) = batch.as_ref().and_then(|batch| batch.problem.clone()) {
            return Some(problem);
        }
        if id.places.is_empty() && hash_identifies.is_none() {
            return Some(
                "say what identifies an event: `.id(…)`, `.hash_as_id()` if each body holds an id \
                 or a time, or `.no_id()`"
                    .to_owned(),
            );
        }
        let shares_sources = batch.as_ref().is_some_and(|batch| batch.id_and_type.is_none());
        if shares_sources && !id.places.iter().all(is_in_item) {
            return Some("a batch's id must be in each item, or all would share one".to_owned());
        }
        self.places().find_map(|place| match place {
            Place::Invalid(problem) => Some(problem.clone()),
            _ => None,
        })
    }

    fn places(&self) -> impl Iterator<Item = &Place> {
        [&self.scheme.signature, &self.description.id, &self.description.event_type]
            .into_iter()
            .chain(self.scheme.timestamp.iter().map(|(source, _)| source))
            .chain(&self.description.id_scope)
            .chain(self.description.required.iter().map(|(source, _)| source))
            .flat_map(|source| &source.places)
    }
}
